// Turns the thinned curves of runs into what is drawn. A series is {x, y, low, high}, rising in x.
"use strict";

function decode(text, Kind) {
  return new Kind(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
}

// One run's curve along an axis. Points that have no place on it (no time was logged) are dropped.
function placed(steps, times, values, axis, length) {
  const n = steps.length;
  const [lows, highs] = values.length > n ? [n, 2 * n] : [0, 0];
  const series = { x: [], y: [], low: [], high: [] };
  for (let i = 0; i < n; i++) {
    const x = axis === "time" ? times[i] : axis === "percent" ? (100 * steps[i]) / length : steps[i];
    if (!Number.isFinite(x)) continue;
    series.x.push(x);
    series.y.push(values[i]);
    series.low.push(values[lows + i]);
    series.high.push(values[highs + i]);
  }
  return series;
}

// A centred mean over about 2% of the curve. It does not lag, and leaves the ends and short curves alone.
function smoothed(series) {
  const { y } = series;
  const widest = Math.round(y.length / 100);
  const mean = (value, i) => {
    const reach = Math.min(widest, i, y.length - 1 - i);
    const around = y.slice(i - reach, i + reach + 1);
    return around.every(Number.isFinite) ? around.reduce((a, b) => a + b) / around.length : value;
  };
  return { ...series, y: y.map(mean) };
}

// The series at each of `xs`: interpolated between its own points, and null outside them.
function sampled(series, xs) {
  let i = 0;
  return xs.map((x) => {
    if (x < series.x[0] || x > series.x.at(-1)) return null;
    while (series.x[i] < x) i++;
    if (series.x[i] === x) return { y: series.y[i], low: series.low[i], high: series.high[i] };
    const share = (x - series.x[i - 1]) / (series.x[i] - series.x[i - 1]);
    const between = (column) => column[i - 1] + share * (column[i] - column[i - 1]);
    return { y: between(series.y), low: between(series.low), high: between(series.high) };
  });
}

// The mean of several runs, in pieces. A piece ends wherever a run starts or stops, so that the jump
// that this causes in the mean is never drawn as if it were a change in the metric.
function averaged(runs) {
  const xs = [...new Set(runs.flatMap((series) => series.x))].sort((a, b) => a - b);
  const columns = runs.map((series) => sampled(series, xs));
  const pieces = [];
  const add = (i, members) => {
    const key = members.join();
    if (pieces.at(-1)?.key !== key) pieces.push({ key, runs: members.length, x: [], y: [], low: [], high: [] });
    const piece = pieces.at(-1);
    const points = members.map((run) => columns[run][i]);
    piece.x.push(xs[i]);
    piece.y.push(points.reduce((sum, point) => sum + point.y, 0) / points.length);
    piece.low.push(Math.min(...points.map((point) => point.low).filter(Number.isFinite)));
    piece.high.push(Math.max(...points.map((point) => point.high).filter(Number.isFinite)));
  };
  xs.forEach((_, i) => {
    const here = [...runs.keys()].filter((run) => columns[run][i]);
    const arriving = here.filter((run) => columns[run][i - 1]);
    const leaving = here.filter((run) => columns[run][i + 1]);
    if (arriving.length && arriving.length < here.length) add(i, arriving);
    add(i, here);
    if (leaving.length && leaving.length < here.length) add(i, leaving);
  });
  return pieces;
}
