// The figure of one metric's curves.
//
// A figure has Plotly's `data` and `layout`, `notes` for its heading, the `legend` and `table` that it is
// exported with, and `stops`: the places whose values can be read, each with an x, perhaps a y, and `read()`.

const TIME_UNITS = [[172800, 86400, "days"], [7200, 3600, "hours"], [180, 60, "minutes"], [0, 1, "seconds"]];

function nonFiniteMarks(xs, words, colour) {
  return {
    x: xs, y: xs.map(() => 0.96), yaxis: "y2", text: words, meta: "non-finite",
    mode: "markers", marker: { symbol: "x-thin", size: 8, line: { width: 2, color: colour } },
  };
}

// One closed outline for each stretch without a gap.
function band(series, colour) {
  const x = [], y = [];
  let stretch = [];
  for (let i = 0; i <= series.x.length; i++) {
    if (Number.isFinite(series.low[i]) && Number.isFinite(series.high[i])) {
      stretch.push(i);
    } else if (stretch.length) {
      const back = [...stretch].reverse();
      x.push(...[...stretch, ...back].map((j) => series.x[j]), null);
      y.push(...stretch.map((j) => series.high[j]), ...back.map((j) => series.low[j]), null);
      stretch = [];
    }
  }
  return { x, y, meta: "band", mode: "none", fill: "toself", fillcolor: colour };
}

function line(series, name, colour, { markers, dashed, width, symbol }) {
  // A point with no neighbour would be invisible without a marker.
  const alone = (i) => !Number.isFinite(series.y[i - 1]) && !Number.isFinite(series.y[i + 1]);
  const sizes = series.y.map((_, i) => (markers || alone(i) ? 5.5 : 0));
  return {
    x: series.x, y: gaps(series.y), name: plain(name), meta: "line",
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    line: { color: colour, width, dash: dashed ? "4px,3px" : "solid" },
    marker: { size: sizes, symbol, color: colour, opacity: 1, line: { width: 0 } },
  };
}

// Smoothing and downsampling flatten a spike, and a band is too faint to show one, so each gets a stem.
function stems(found, colour) {
  return {
    x: found.flatMap(([x]) => [x, x, null]), y: found.flatMap(([, from, to]) => [from, to, null]),
    meta: "spike", mode: "lines+markers", line: { color: colour, width: 1 },
    marker: { color: colour, size: found.flatMap(() => [0, 4, 0]), opacity: 1, line: { width: 0 } },
  };
}

// A marker for each point of the run that has the most.
function evaluatedSizes(piece, runs) {
  const fullest = new Set(runs.reduce((a, b) => (b.x.length > a.x.length ? b : a)).x);
  return piece.x.map((x) => (fullest.has(x) || piece.x.length === 1 ? 5.5 : 0));
}

// Each selected run's series, by its index.
function selectedSeries(chart, view) {
  const selected = new Set(view.groups.flatMap((group) => group.runs));
  const byRun = new Map();
  for (const [run, steps, times, values] of chart.series.filter(([run]) => selected.has(run))) {
    const columns = [decode(study.axes[steps], Float64Array), decode(study.axes[times], Float64Array)];
    const series = placed(...columns, decode(values, Float32Array), view.axis, study.runs[run].length);
    if (series.x.length) byRun.set(run, view.smooth && !chart.evaluation && jagged(series) ? smoothed(series) : series);
  }
  return byRun;
}

// What is drawn as one line, best first: a group's runs together, or each of them alone.
function curveEntries(byRun, view) {
  return view.groups.flatMap((group) => {
    const runs = group.runs.filter((run) => byRun.has(run)).map((run) => ({ ...study.runs[run], ...byRun.get(run) }));
    const about = { colour: group.colour, group: group.label, first: group.label === study.groups[0].label };
    if (view.single) return runs.map((run) => ({ ...about, name: run.name, runs: [run] }));
    return runs.length ? [{ ...about, name: group.short, runs }] : [];
  });
}

function entryTraces({ name, colour, first, runs }, chart, view) {
  const markers = chart.evaluation && runs.every((run) => run.x.length <= 60);
  const ended = runs.some((run) => run.finished);
  const traces = [];
  for (const piece of averaged(runs)) {
    const partial = piece.runs < runs.length;
    const count = partial ? ` (${piece.runs} of ${runs.length} runs)` : "";
    const drawn = line(piece, name + count, colour, { markers, width: first ? 2.6 : 1.6, dashed: partial || !ended });
    // Where a mean is interpolated, nothing was evaluated, so no marker may claim that it was.
    if (markers) drawn.marker.size = evaluatedSizes(piece, runs);
    traces.push(drawn);
    if (view.band && piece.low.some((low, i) => low < piece.high[i])) {
      traces.push({ ...band(piece, colour), opacity: Math.max(0.05, Math.min(0.17, 0.6 / view.groups.length)) });
    }
  }
  for (const run of runs) {
    run.spikes = spikes(run);
    if (run.spikes.length) traces.push(stems(run.spikes, colour));
    const bad = [...run.y.keys()].filter((i) => !Number.isFinite(run.y[i]));
    if (bad.length) traces.push(nonFiniteMarks(bad.map((i) => run.x[i]), bad.map((i) => String(run.y[i])), colour));
  }
  return traces;
}

// Null if none of the selected runs has anything to draw.
function curveFigure(chart, view) {
  const byRun = selectedSeries(chart, view);
  const every = [...byRun.values()];
  if (!every.length) return null;
  const end = Math.max(0, ...every.map((series) => series.x.at(-1)));
  const [, xUnit, title] =
    view.axis === "time" ? TIME_UNITS.find(([from]) => end >= from) : [0, 1, view.axis === "step" ? "step" : "% of run"];
  for (const series of every) series.x = series.x.map((x) => x / xUnit);

  const entries = curveEntries(byRun, view);
  // The first group's thick line lies on top of a crowd, but under a lone rival, which it could hide.
  const stacked = view.groups.length > 2 ? [...entries].reverse() : entries;
  const traces = stacked.flatMap((entry) => entryTraces(entry, chart, view));
  const alarm = traces.some((trace) => trace.meta === "non-finite");
  const xs = [...new Set(every.flatMap((series) => series.x))].sort((a, b) => a - b);
  const zoom = { x: view.zoom?.x?.map((x) => x / xUnit), y: view.zoom?.y };
  // A log scale would hide a zero or a negative value.
  const log = chart.log && view.log && every.every((series) => series.low.every((value) => !(value <= 0)));
  const heights = zoom.y?.[0] > 0 ? zoom.y : extent(traces.filter((trace) => !trace.yaxis).map((trace) => trace.y));
  const xaxis = { title, ...(view.axis === "step" && stepAxis(zoom.x ?? [xs[0], xs.at(-1)])) };
  const treated = [every.some((series) => series.smoothed) && "smoothed", every.some((series) => series.binned) && "binned"];
  const averages = entries.some((entry) => entry.runs.length > 1);
  return {
    data: [...traces.filter((trace) => trace.meta === "band"), ...traces.filter((trace) => trace.meta !== "band")],
    layout: layout(xaxis, log ? logAxis(heights) : { type: "linear" }, { ...view, zoom }),
    notes: [...treated, log && "log scale", alarm && "× non-finite values"].filter(Boolean),
    key: [
      averages && "line: mean over seeds",
      traces.some((trace) => trace.meta === "band") && "band: lowest to highest value",
      traces.some((trace) => trace.line?.dash?.includes("px")) && "dashed: some runs have not finished",
      view.groups.length < study.groups.length && `${view.groups.length} of ${study.groups.length} groups`,
    ].filter(Boolean),
    alarm, xUnit, yTitle: chart.metric,
    legend: entries.map(({ name, colour, runs }) => ({
      name, mode: "lines",
      line: { color: colour, width: 2.5, dash: runs.some((run) => run.finished) ? "solid" : "4px,3px" },
    })),
    stops: xs.map((x) => ({ x, read: () => readCurves(entries, x, title, treated.filter(Boolean)) })),
    table: () => curveTable(entries, chart.metric),
  };
}

function curveTable(entries, metric) {
  const binned = entries.some((entry) => entry.runs.some((run) => run.binned));
  const number = (value) => rounded(value, 7); // As far as float32 goes.
  const rows = entries.flatMap(({ group, runs }) => runs.flatMap((run) => run.step.map((step, i) => [
    group, run.name, step, Number.isFinite(run.time[i]) ? run.time[i] : "", number(run.logged[i]),
    ...(binned ? [number(run.low[i]), number(run.high[i])] : []),
  ])));
  return [["group", "run", "step", "seconds", metric, ...(binned ? ["lowest nearby", "highest nearby"] : [])], ...rows];
}
