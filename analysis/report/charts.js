// Builds Plotly figures: a metric's curves, and a final metric against a swept value.

const INK = "#1c2433";
const FAINT = "#667085";
const TIME_UNITS = [[172800, 86400, "days"], [7200, 3600, "hours"], [180, 60, "minutes"], [0, 1, "seconds"]];

// Plotly reads tags and %{templates} in its labels, and users' names must stay text.
const ENTITIES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;" };
const plain = (text) => String(text).replace(/[&<>%]/g, (character) => ENTITIES[character]);
const gaps = (values) => values.map((value) => (Number.isFinite(value) ? value : null));

function layout(xaxis, yaxis) {
  const axis = { gridcolor: "#eef0f4", zeroline: false, automargin: true, exponentformat: "e", minexponent: 4 };
  const title = { text: plain(xaxis.title), standoff: 6, font: { size: 11 } };
  return {
    margin: { l: 46, r: 14, t: 10, b: 38 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: FAINT },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", font: { color: INK, size: 12 }, align: "left" },
    xaxis: { ...axis, linecolor: "#d5d9e2", ...xaxis, title },
    yaxis: { ...axis, ...yaxis },
    // Marks for non-finite values sit along the top, whatever the scale.
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

function nonFiniteMarks(xs, words, colour, name) {
  return {
    x: xs, y: xs.map(() => 0.96), yaxis: "y2", name: plain(name), text: words, meta: "non-finite",
    mode: "markers", marker: { symbol: "x-thin", size: 8, line: { width: 2, color: colour } },
    hovertemplate: "%{fullData.name}<br><b>%{text}</b> at %{x}<extra></extra>",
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
  return { x, y, meta: "band", mode: "none", fill: "toself", fillcolor: colour, hoverinfo: "skip" };
}

function line(series, name, colour, { markers, dashed, width }) {
  // A point with no neighbour would be invisible without a marker.
  const alone = (i) => !Number.isFinite(series.y[i - 1]) && !Number.isFinite(series.y[i + 1]);
  const sizes = series.y.map((_, i) => (markers || alone(i) ? 5.5 : 0));
  return {
    x: series.x, y: gaps(series.y), name: plain(name), meta: "line",
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    line: { color: colour, width, dash: dashed ? "4px,3px" : "solid" },
    marker: { size: sizes, color: colour, opacity: 1, line: { width: 0 } },
    hovertemplate: "%{fullData.name}<br><b>%{y:.5~g}</b> at %{x:,.6~r}<extra></extra>",
  };
}

// Smoothing and downsampling flatten a spike, and a band is too faint to show one, so each gets a stem.
function stems(found, colour, name) {
  return {
    x: found.flatMap(([x]) => [x, x, null]), y: found.flatMap(([, from, to]) => [from, to, null]),
    name: plain(name), meta: "spike", mode: "lines+markers", line: { color: colour, width: 1 },
    marker: { color: colour, size: found.flatMap(() => [0, 4, 0]), opacity: 1, line: { width: 0 } },
    hovertemplate: "%{fullData.name}<br><b>%{y:.5~g}</b> near %{x:,.4~r}<extra></extra>",
  };
}

// Plotly labels every digit of a log axis, which crowds it when it spans a decade or two.
function logAxis(all) {
  const low = Math.min(...all.map((series) => Math.min(...series.low.filter(Number.isFinite))));
  const high = Math.max(...all.map((series) => Math.max(...series.high.filter(Number.isFinite))));
  if (!(high / low > 6 && high / low < 1000)) return { type: "log", minorloglabels: "complete" };
  const decades = [0, 1, 2, 3].map((i) => Math.floor(Math.log10(low)) + i);
  const tickvals = decades.flatMap((power) => [1, 2, 5].map((digit) => Number(`${digit}e${power}`)));
  return { type: "log", tickvals, ticktext: tickvals.map(String) };
}

function curveFigure(chart, axes, study, view) {
  const byRun = new Map();
  for (const [run, steps, times, values] of chart.series) {
    if (!view.groups.some((group) => group.runs.includes(run))) continue;
    const series = placed(axes(steps), axes(times), decode(values, Float32Array), view.axis, study.runs[run].length);
    if (series.x.length) byRun.set(run, view.smooth && !chart.evaluation && jagged(series) ? smoothed(series) : series);
  }
  const all = [...byRun.values()];
  let title = view.axis === "percent" ? "% of run" : "step";
  if (view.axis === "time") {
    const end = Math.max(0, ...all.map((series) => series.x.at(-1)));
    const [, seconds, unit] = TIME_UNITS.find(([from]) => end >= from);
    for (const series of all) series.x = series.x.map((x) => x / seconds);
    title = unit;
  }

  const bands = [], lines = [], marks = [];
  // The first group's thick line lies on top of a crowd, but under a lone rival, which it could hide.
  for (const group of view.groups.length > 2 ? [...view.groups].reverse() : view.groups) {
    const members = group.runs.filter((run) => byRun.has(run));
    const first = group === study.groups[0];
    const markers = chart.evaluation && members.every((run) => byRun.get(run).x.length <= 60);
    const style = { markers, width: first ? 2.6 : 1.6 };
    const pieces = view.single
      ? members.map((run) => ({ ...byRun.get(run), run: study.runs[run] }))
      : averaged(members.map((run) => byRun.get(run)));
    const ended = members.some((run) => study.runs[run].state === "finished");
    for (const piece of pieces) {
      const partial = piece.run ? piece.run.state !== "finished" : piece.runs < members.length || !ended;
      const count = piece.runs < members.length ? ` (${piece.runs} of ${members.length} runs)` : "";
      const name = piece.run ? piece.run.name : group.label + count;
      const drawn = line(piece, name, group.colour, { ...style, dashed: partial });
      // Where a mean is interpolated, nothing was evaluated, so no marker may claim that it was.
      if (markers && !piece.run) drawn.marker.size = evaluatedSizes(piece, members.map((run) => byRun.get(run)));
      lines.push(drawn);
      if (view.band && piece.low.some((low, i) => low < piece.high[i])) {
        bands.push({ ...band(piece, group.colour), opacity: view.groups.length > 4 ? 0.09 : 0.16 });
      }
    }
    for (const run of members) {
      const { x, y } = byRun.get(run);
      const found = spikes(byRun.get(run));
      if (found.length) lines.push(stems(found, group.colour, study.runs[run].name));
      const bad = [...y.keys()].filter((i) => !Number.isFinite(y[i]));
      const words = bad.map((i) => String(y[i]));
      if (bad.length) marks.push(nonFiniteMarks(bad.map((i) => x[i]), words, group.colour, study.runs[run].name));
    }
  }
  // A log scale would hide a zero or a negative value.
  const log = chart.log && view.log && all.every((series) => series.low.every((value) => !(value <= 0)));
  const yaxis = log ? logAxis(all) : { type: "linear" };
  const notes = [
    all.some((series) => series.smoothed) && "smoothed", log && "log scale", marks.length && "non-finite values",
  ].filter(Boolean);
  if (!all.length) notes.push(view.axis === "time" ? "no times were logged" : "not logged by the groups shown");
  return { data: [...bands, ...lines, ...marks], layout: layout({ title }, yaxis), notes, alarm: marks.length > 0 };
}

// A marker for each point of the run that has the most.
function evaluatedSizes(piece, runs) {
  const fullest = new Set(runs.reduce((a, b) => (b.x.length > a.x.length ? b : a)).x);
  return piece.x.map((x) => (fullest.has(x) || piece.x.length === 1 ? 5.5 : 0));
}

function sweepFigure(sweep, study) {
  const category = sweep.scale === "category";
  const points = sweep.points.map((point) => ({ ...point, ...study.groups[point.group] }));
  if (!category) points.sort((a, b) => a.x - b.x);
  // Categories are numbered here: Plotly would take "1e-5" for a number and merge equal labels.
  const places = [...new Set(points.map((point) => point.x))];
  const at = (point) => (category ? places.indexOf(point.x) : point.x);
  const data = [];
  for (const key of category ? [] : new Set(points.map((point) => point.line))) {
    const joined = points.filter((point) => point.line === key);
    if (new Set(joined.map(at)).size < joined.length) continue;
    const y = joined.map((point) => point.mean);
    data.push({ x: joined.map(at), y, mode: "lines", line: { color: "#b9c0cc", width: 1.5 }, hoverinfo: "skip" });
  }
  // One trace for each kind of mark, however many groups there are.
  const each = (value) => points.map(value);
  const singles = points.flatMap((point) => (point.values.length > 1 ? point.values.map((y) => ({ ...point, y })) : []));
  const hovertemplate = "%{text}<br><b>%{y:.5~g}</b><extra></extra>";
  data.push(
    {
      x: each(at), y: each((point) => point.mean), mode: "markers", marker: { size: 0.1 }, hoverinfo: "skip",
      error_y: { array: each((point) => point.error), color: "#e3e7ee", thickness: 7, width: 0 },
    },
    {
      x: singles.map(at), y: singles.map((point) => point.y), mode: "markers", hovertemplate,
      text: singles.map((point) => `one run of ${plain(point.label)}`),
      marker: { size: 6, symbol: "circle-open", color: singles.map((point) => point.colour) },
    },
    {
      x: each(at), y: each((point) => point.mean), mode: "markers", hovertemplate, meta: "means",
      text: each((point) => plain(point.label)),
      marker: {
        color: each((point) => point.colour), opacity: 1, line: { width: 1.5, color: "#fff" },
        size: each((point) => (point.group === 0 ? 14 : 10)),
        symbol: each((point) => (point.group === 0 ? "diamond" : "circle")),
      },
    },
  );
  for (const point of points.filter((point) => point.mean === null)) {
    data.push(nonFiniteMarks([at(point)], ["not finite"], point.colour, point.label));
  }

  const xaxis = { title: sweep.key ?? "", type: category ? "linear" : sweep.scale, showgrid: false };
  if (category || places.length <= 12) {
    const ticks = places.map((x) => points.find((point) => point.x === x));
    const short = (text) => (text.length > 28 ? `${text.slice(0, 12)}…${text.slice(-15)}` : text);
    Object.assign(xaxis, {
      tickvals: ticks.map(at), ticktext: ticks.map((point) => plain(short(point.text))),
      ticks: "outside", ticklen: 3, tickcolor: "#d5d9e2", tickfont: { size: 10 },
    });
    if (category) xaxis.range = [-0.5, places.length - 0.5];
  }
  const figure = { data, layout: layout(xaxis, {}), notes: [singles.length ? "● mean  ○ one run" : "● one run"] };
  if (points.some((point) => point.error)) figure.notes.push("bar: 95% sampling error");
  if (points.some((point) => point.mean === null)) figure.notes.push("×: not finite");
  if (sweep.before !== null) {
    const y = sweep.before;
    const dotted = { color: FAINT, width: 1, dash: "dot" };
    figure.layout.shapes = [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: dotted }];
    figure.layout.annotations = [
      { text: "before training", xref: "paper", x: 1, y, xanchor: "right", yanchor: "bottom", showarrow: false },
    ];
  }
  return figure;
}
