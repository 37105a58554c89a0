// Turns the downsampled curves of runs into what is drawn. A series is {x, y, low, high}, rising in x.
// A single run's also has each point's `step`, `time` and `logged` value, and says whether it is `binned`.

function decode(text, Kind) {
  return new Kind(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
}

// One run's curve along an axis. Points that have no place on it (no time was logged) are dropped.
function placed(steps, times, values, axis, length) {
  const n = steps.length;
  const binned = values.length > n;
  const [lows, highs, logged] = binned ? [n, 2 * n, 3 * n] : [0, 0, 0];
  const series = { x: [], y: [], low: [], high: [], step: [], time: [], logged: [], binned };
  for (let i = 0; i < n; i++) {
    const x = axis === "time" ? times[i] : axis === "percent" ? (100 * steps[i]) / length : steps[i];
    if (!Number.isFinite(x)) continue;
    series.x.push(x);
    series.y.push(values[i]);
    series.low.push(values[lows + i]);
    series.high.push(values[highs + i]);
    series.step.push(steps[i]);
    series.time.push(times[i]);
    series.logged.push(values[logged + i]);
  }
  return series;
}

// Whether a curve is long and jagged enough to be worth smoothing. A schedule or a counter is not.
function jagged({ y }) {
  const turns = y.filter((value, i) => (value - y[i - 1]) * (y[i + 1] - value) < 0);
  return y.length >= 50 && turns.length > y.length / 5;
}

// A centred, triangular mean over about 3% of the curve. It does not lag, and keeps the starting value.
function smoothed(series) {
  const { y } = series;
  const widest = Math.ceil(y.length / 70);
  const mean = (value, i) => {
    const reach = Math.min(widest, i);
    let sum = 0, total = 0;
    for (let j = i - reach; j <= i + reach && Number.isFinite(value); j++) {
      const weight = Number.isFinite(y[j]) ? reach + 1 - Math.abs(j - i) : 0;
      if (weight) [sum, total] = [sum + weight * y[j], total + weight];
    }
    return total ? sum / total : value;
  };
  return { ...series, y: y.map(mean), smoothed: true };
}

// Points far outside the curve's usual scatter, as [x, the curve's value there, the point's value].
function spikes({ x, y, low, high }) {
  const furthest = y.map((value, i) => (high[i] - value >= value - low[i] ? high[i] : low[i]));
  const gaps = furthest.map((value, i) => Math.abs(value - y[i]));
  const sorted = gaps.filter(Number.isFinite).sort((a, b) => a - b);
  const usual = sorted[Math.floor(0.9 * sorted.length)];
  const level = (i) => [y[i - 1], y[i + 1]].some((value) => value === furthest[i]); // a step, not a spike
  const found = [...x.keys()].filter((i) => gaps[i] > 4 * usual && Number.isFinite(gaps[i]) && !level(i));
  const largest = (i) => !found.some((j) => Math.abs(j - i) <= y.length / 70 + 1 && gaps[j] > gaps[i]);
  return found.filter(largest).map((i) => [x[i], y[i], furthest[i]]);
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
