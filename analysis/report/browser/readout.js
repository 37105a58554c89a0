// Shows a chart's values, under the pointer or by the arrow keys. They are never the smoothed ones.

const MAX_READOUT_ROWS = 30;

// What a run logged at x, or an estimate from its neighbours, or null if x is outside the run.
function loggedAt(run, x) {
  const i = run.x.findIndex((own) => own >= x);
  if (i < 0 || x < run.x[0]) return null;
  if (run.x[i] !== x) {
    const share = (x - run.x[i - 1]) / (run.x[i] - run.x[i - 1]);
    return { value: run.logged[i - 1] + share * (run.logged[i] - run.logged[i - 1]), estimated: true };
  }
  // A bin may hide something worse than the value that stands for it.
  const hidden = Number.isFinite(run.y[i]) ? run.spikes.find(([at]) => at === x)?.[2] : run.y[i];
  return { value: run.logged[i], nearby: Object.is(hidden, run.logged[i]) ? undefined : hidden };
}

// Curves are held as float32, so the last digits of a large count are not the ones that were logged.
const formatLogged = (value) => (Math.abs(value) >= 2 ** 24 ? rounded(value, 5).toExponential() : formatNumber(value));

function readCurves(entries, x, axis, treated) {
  const rows = entries.map(({ name, colour, runs }) => {
    const found = runs.map((run) => loggedAt(run, x)).filter(Boolean);
    const states = [...new Set(runs.filter((run) => !run.finished).map((run) => run.state))];
    if (!found.length) return { name, colour, value: "–", note: states.join(", ") };
    const estimated = found.some((point) => point.estimated);
    const mean = found.reduce((sum, point) => sum + point.value, 0) / found.length;
    const notes = [
      found.length < runs.length ? `${found.length} of ${runs.length} runs` : runs.length > 1 && `mean of ${runs.length} runs`,
      estimated && "interpolated",
      ...found.map(({ nearby }) => nearby !== undefined && `${formatLogged(nearby)} nearby`),
    ];
    return { name, colour, value: (estimated ? "≈ " : "") + formatLogged(mean), note: notes.filter(Boolean).join(", ") };
  });
  // System metrics are logged by the clock, so their steps are estimates.
  const step = Number.isInteger(x) || Math.abs(x) < 10 ? `step ${formatNumber(x, 4)}` : `about step ${Math.round(x)}`;
  const title = axis === "step" ? step : `${formatNumber(x, 4)} ${axis}`;
  return { title, rows, note: `Values as logged.${treated.length ? ` The lines are ${treated.join(" and ")}.` : ""}` };
}

// Where a stop is, in pixels from the plot's corner. Plotly has no public way to convert.
function pixels(plot, { x, y }) {
  const { xaxis, yaxis } = plot._fullLayout;
  const along = (axis, value) => (value === undefined ? undefined : axis._offset + axis.d2p(value));
  const [left, top] = [along(xaxis, x), along(yaxis, y)];
  return { left, top, inView: !(left < xaxis._offset - 1 || left > xaxis._offset + xaxis._length + 1) };
}

const stopsInView = (card) => card.figure.stops.filter((stop) => pixels(card.plot, stop).inView);

function hideReadout() {
  all("#readout, .cursor").forEach((shown) => (shown.hidden = true));
}

function showReadout(card, stop) {
  card.stop = stop;
  const { title, rows, note = "" } = stop.read();
  const more = rows.length > MAX_READOUT_ROWS ? `And ${rows.length - MAX_READOUT_ROWS} more. ` : "";
  const lines = rows.slice(0, MAX_READOUT_ROWS).map((row) => element(
    "tr", {}, element("td", {}, dot(row.colour), row.name), element("td.number", {}, row.value), element("td.faint", {}, row.note),
  ));
  const box = byId("readout");
  box.replaceChildren(element("b", {}, title), element("table", {}, ...lines), element("div.note", {}, more + note));
  box.hidden = card.cursor.hidden = false;

  const { xaxis, yaxis } = card.plot._fullLayout;
  const { left, top } = pixels(card.plot, stop);
  const size = left === undefined || top === undefined ? 1 : 10;
  const span = (at, axis) => (at === undefined ? [axis._offset, axis._length] : [at - size / 2, size]);
  const [[x, width], [y, height]] = [span(left, xaxis), span(top, yaxis)];
  card.cursor.style.cssText = `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
  const mark = card.cursor.getBoundingClientRect();
  const beside = mark.right + 14 + box.offsetWidth < innerWidth ? mark.right + 14 : mark.left - 14 - box.offsetWidth;
  box.style.left = `${Math.max(4, beside)}px`;
  box.style.top = `${Math.max(4, Math.min(mark.top, innerHeight - box.offsetHeight - 4))}px`;
}

function readUnderPointer(card, { clientX, clientY, buttons }) {
  const corner = card.plot.getBoundingClientRect();
  const distance = (stop) => {
    const { left = clientX - corner.left, top = clientY - corner.top } = pixels(card.plot, stop);
    return Math.hypot(corner.left + left - clientX, corner.top + top - clientY);
  };
  const stops = buttons ? [] : stopsInView(card);
  if (!stops.length) return hideReadout();
  showReadout(card, stops.reduce((a, b) => (distance(b) < distance(a) ? b : a)));
}

function readByKey(card, event) {
  const stops = stopsInView(card);
  const move = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
  if (event.key === "Escape") hideReadout();
  if (!move || !stops.length || event.altKey || event.metaKey) return;
  event.preventDefault();
  const from = stops.findIndex((stop) => stop.x === card.stop?.x && stop.y === card.stop?.y);
  showReadout(card, stops[Math.max(0, Math.min(stops.length - 1, from + move))]);
}
