// The figures of final values: against one setting, as a heat map of two, and as parallel coordinates.

const VIRIDIS = ["#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#fde725"];
// Without its ends, which would be lost against a dark or a light ground.
const LINE_RAMP = ["#6a5acd", "#3b6fb0", "#2a8f9e", "#22a884", "#6cc24a", "#d9c514"];

function finalFigure(sweep, view) {
  const points = sweep.points.map((point) => ({ ...point, ...study.groups[point.group] }));
  const figure = { against: againstFigure, heat: heatFigure, parallel: parallelFigure }[sweep.kind](sweep, points, view);
  const keys = Object.keys(points[0].settings);
  const cell = (text) => (text !== "" && Number.isFinite(Number(text)) ? Number(text) : text);
  const table = () => [
    ["group", ...keys, `${sweep.metric} mean`, "runs"],
    ...points.map((point) => [point.label, ...Object.values(point.settings).map(cell), point.mean ?? "", point.values.length]),
  ];
  return { key: [], legend: [], ...figure, table };
}

function finalStop(x, y, points, title) {
  const row = ({ short, colour, mean, values, text }) => ({
    name: short, colour,
    value: mean === null ? (values.length ? "not finite" : text) : formatNumber(mean),
    note: values.length > 1 ? `mean of ${values.slice(0, 5).map((v) => formatNumber(v ?? NaN)).join(", ")}${values[5] ? ", …" : ""}` : "",
  });
  return { x, y, read: () => ({ title, rows: points.map(row) }) };
}

const describeSettings = (point) => Object.entries(point.settings).map((pair) => pair.join("=")).join(", ");

function againstFigure(sweep, points, view) {
  const { theme } = view;
  // Names run down the side, where each has room to be read whole.
  const sideways = sweep.scale === "category";
  const [along, across] = sideways ? ["y", "x"] : ["x", "y"];
  const trace = (marks, rest) => ({ [along]: marks.map((mark) => mark.x), [across]: marks.map((mark) => mark.mean), ...rest });
  const data = [];
  for (const key of sideways ? [] : new Set(points.map((point) => point.line))) {
    const joined = points.filter((point) => point.line === key).sort((a, b) => a.x - b.x);
    if (new Set(joined.map((point) => point.x)).size < joined.length) continue;
    data.push(trace(joined, { mode: "lines", line: { color: theme.line, width: 1.5 } }));
  }
  // One trace for each kind of mark, however many groups there are.
  const stacked = [...points].reverse(); // The best lie on top.
  const each = (value) => stacked.map(value);
  const singles = points.flatMap((point) => (point.values.length > 1 ? point.values.map((mean) => ({ ...point, mean })) : []));
  const symbol = (point) => (point.group === 0 ? "diamond" : "circle");
  const errors = { array: each((point) => point.error), color: theme.bar, thickness: 7, width: 0 };
  data.push(
    trace(stacked, { mode: "markers", marker: { size: 0.1, color: theme.bar }, [`error_${across}`]: errors }),
    trace(singles, { mode: "markers", marker: { size: 6, symbol: "circle-open", color: singles.map((point) => point.colour) } }),
    trace(stacked, {
      mode: "markers", meta: "means",
      marker: {
        color: each((point) => point.colour), opacity: 1, line: { width: 1.5, color: theme.paper },
        size: each((point) => (point.group === 0 ? 14 : 10)), symbol: each(symbol),
      },
    }),
  );
  const diverged = points.filter((point) => point.mean === null);
  if (!sideways) data.push(...diverged.map((point) => nonFiniteMarks([point.x], ["not finite"], point.colour)));

  const setting = { title: sweep.key ?? "", type: sideways ? "linear" : sweep.scale, showgrid: sideways };
  const inView = sweep.ticks.filter((x) => !view.zoom?.x || (x >= view.zoom.x[0] && x <= view.zoom.x[1]));
  if (sideways) {
    Object.assign(setting, namedTicks(sweep.ticks, sweep.labels), { range: [sweep.ticks.length - 0.5, -0.5], fixedrange: true });
  } else if (sweep.ticks.length <= 12 && inView.length) {
    Object.assign(setting, namedTicks(sweep.ticks, sweep.labels), { ticks: "outside", ticklen: 3, tickcolor: theme.line });
  } else if (sweep.scale === "log") {
    Object.assign(setting, logAxis(view.zoom?.x ?? extent([sweep.ticks])));
  }
  const made = sideways ? layout({ title: sweep.metric }, setting, view) : layout(setting, {}, view);
  if (sweep.before !== null) {
    const at = { [`${along}ref`]: "paper", [`${along}0`]: 0, [`${along}1`]: 1, [`${across}0`]: sweep.before, [`${across}1`]: sweep.before };
    made.shapes = [{ type: "line", ...at, line: { color: theme.faint, width: 1, dash: "dot" } }];
    const anchors = sideways ? { xanchor: "left", yanchor: "top" } : { xanchor: "right", yanchor: "bottom" };
    made.annotations = [
      { text: "before training", [`${along}ref`]: "paper", [along]: 1, [across]: sweep.before, ...anchors, showarrow: false },
    ];
  }
  const named = points.slice(0, study.shownAtFirst);
  const stop = (at) => {
    const here = points.filter((point) => point.x === at);
    const title = describeSettings(here[0]) || sweep.title;
    return sideways ? finalStop(undefined, at, here, title) : finalStop(at, undefined, here, title);
  };
  return {
    data, layout: made, yTitle: sideways ? undefined : sweep.metric, stops: sweep.ticks.map(stop),
    height: sideways ? 60 + sweep.labels.length * (12 + 14 * Math.max(...sweep.labels.map((label) => label.split("\n").length))) : 0,
    notes: [
      singles.length ? "● mean  ○ one run" : "● one run",
      points.some((point) => point.error) && "bar: 95% sampling error",
      diverged.length && (sideways ? "no mark: not finite" : "×: not finite"),
    ].filter(Boolean),
    key: ["◆ ranked first", named.length < points.length && `the legend names the best ${named.length} of ${points.length}`].filter(Boolean),
    legend: named.map((point) => ({ name: point.short, mode: "markers", marker: { color: point.colour, symbol: symbol(point), size: 9 } })),
  };
}

// The better end of a scale is always the bright one.
function colourScale(sweep, points, ramp) {
  const [low, high] = extent([points.map((point) => point.mean)]);
  const merit = (mean) => (high > low ? (sweep.maximize ? mean - low : high - mean) / (high - low) : 0.5);
  const colours = sweep.maximize ? ramp : [...ramp].reverse();
  return { low, high, merit, colorscale: colours.map((colour, i) => [i / (ramp.length - 1), colour]) };
}

function heatFigure(sweep, points, view) {
  const [x, y] = sweep.axes;
  const { merit, colorscale } = colourScale(sweep, points, VIRIDIS);
  const z = y.labels.map(() => x.labels.map(() => null));
  for (const { cell, mean } of points) z[cell[1]][cell[0]] = mean;
  const axis = ({ key, labels }) => ({
    title: key, ...namedTicks([...labels.keys()], labels), showgrid: false, showline: false, ticks: "", fixedrange: true,
  });
  const annotations = points.map(({ cell, mean, text, group }) => ({
    x: cell[0], y: cell[1], text: group === 0 ? `<b>◆ ${plain(text)}</b>` : plain(text), showarrow: false,
    font: { color: mean === null ? view.theme.faint : merit(mean) > 0.55 ? "#111" : "#fff", size: x.labels.length > 7 ? 9 : 11 },
  }));
  const title = { text: view.isExport ? plain(wrapped(sweep.metric, 44)) : "", side: "right" };
  const ordered = [...points].sort((a, b) => b.cell[1] - a.cell[1] || a.cell[0] - b.cell[0]);
  return {
    data: [{ type: "heatmap", z, colorscale, xgap: 2, ygap: 2, colorbar: { thickness: 10, outlinewidth: 0, title } }],
    layout: { ...layout(axis(x), axis(y), view), annotations },
    height: 90 + 34 * y.labels.length,
    notes: ["◆ ranked first", sweep.note].filter(Boolean),
    stops: ordered.map((point) => finalStop(...point.cell, [point], describeSettings(point))),
  };
}

// Plotly's own parallel coordinates need WebGL, and cannot be saved as vectors.
function parallelFigure(sweep, points, view) {
  const { theme } = view;
  const { merit } = colourScale(sweep, points, LINE_RAMP);
  const xs = [...sweep.axes.keys()];
  const lines = points.map((point, i) => ({
    x: xs, y: sweep.axes.map((axis) => axis.heights[i]), mode: "lines", meta: "parallel", opacity: i ? 0.75 : 1,
    line: { color: LINE_RAMP[Math.round(merit(point.mean) * (LINE_RAMP.length - 1))], width: i ? 1.4 : 3.5 },
  }));
  const last = xs.length - 1;
  const labels = sweep.axes.map((axis) => wrapped(axis.key, 22));
  const made = layout(
    { ...namedTicks(xs, labels), tickangle: 0, range: [-0.3, last + 0.3], gridcolor: theme.line, showline: false, fixedrange: true },
    { visible: false, range: [-0.06, 1.06], fixedrange: true },
    view,
  );
  made.margin.l = 14;
  made.annotations = sweep.axes.flatMap((axis, x) => axis.ticks.map((y, i) => ({
    x, y, text: plain(axis.labels[i]), xanchor: x === last ? "left" : "right", showarrow: false,
    bgcolor: theme.paper, opacity: 0.9, font: { size: 10, color: theme.ink },
  })));
  const stops = points.map((point, i) => finalStop(last, lines[i].y[last], [point], describeSettings(point)));
  return { data: lines.reverse(), layout: made, height: 260, notes: ["one line a group", "thick: ranked first"], stops };
}
