// What all figures share: colours, the layout, and ticks that suit the range in view.

const LIGHT = { ink: "#1c2433", faint: "#667085", grid: "#eef0f4", line: "#c4cad6", bar: "#e3e7ee", paper: "#fff" };
const DARK = { ink: "#e6e9f0", faint: "#9aa4b8", grid: "#272e3c", line: "#4a5468", bar: "#333c4e", paper: "#1a1f2a" };

// Plotly reads tags and %{templates} in its labels, and users' names must stay text.
const ENTITIES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;", "\n": "<br>" };
const plain = (text) => String(text).replace(/[&<>%\n]/g, (character) => ENTITIES[character]);
const gaps = (values) => values.map((value) => (Number.isFinite(value) ? value : null));
const rounded = (value, digits) => Number(value.toPrecision(digits));

// Breaks lines after a separator, if there is one in their second half.
function wrapped(text, width) {
  return text.replace(new RegExp(`(?=.{${width + 1}})(.{${width >> 1},${width - 1}}[ /_-]|.{${width}})`, "gu"), "$1\n");
}

function formatNumber(value, digits = 5) {
  const short = Number.isInteger(value) ? value : rounded(value, digits);
  return short && Math.abs(short) < 1e-4 ? short.toExponential() : String(short);
}

function extent(columns) {
  let low = Infinity, high = -Infinity;
  for (const column of columns) {
    for (const value of column) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

function layout(xaxis, yaxis, { theme, zoom = {} }) {
  const axis = (given, range) => {
    const made = {
      gridcolor: theme.grid, zeroline: false, automargin: true, exponentformat: "e", minexponent: 4, ...given,
      title: { text: plain(wrapped(given.title ?? "", 60)), standoff: 8, font: { size: 11 } },
    };
    const ends = given.type === "log" ? range?.map(Math.log10) : range;
    return ends?.every(Number.isFinite) ? { ...made, range: [...ends], autorange: false } : made;
  };
  return {
    margin: { l: 46, r: 14, t: 10, b: 38 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: theme.faint },
    paper_bgcolor: theme.paper, plot_bgcolor: theme.paper, showlegend: false, hovermode: false,
    xaxis: axis({ linecolor: theme.line, ...xaxis }, zoom.x),
    yaxis: axis(yaxis, zoom.y),
    // Marks for non-finite values sit along the top, whatever the scale.
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

// Plotly's own ticks crowd a log axis of a decade or two, and vanish from a narrow one.
function logAxis([low, high]) {
  if (!(low > 0 && high > low) || high / low >= 1000) return { type: "log", minorloglabels: "complete" };
  const multiples = (from, count) =>
    Array.from({ length: count }, (_, i) => [1, 2, 5].map((digit) => Number(`${digit}e${from + i}`))).flat();
  let tickvals = multiples(Math.floor(Math.log10(low)), 4);
  if (high / low <= 8) {
    const gap = multiples(Math.floor(Math.log10(high - low)) - 1, 2).find((size) => (high - low) / size <= 7);
    tickvals = Array.from({ length: 10 }, (_, i) => rounded((Math.floor(low / gap) + i) * gap, 12)).filter(Boolean);
  }
  return { type: "log", tickvals, ticktext: tickvals.map((value) => formatNumber(value, 12)) };
}

// There is no step 1.5.
const stepAxis = ([low, high]) => (high - low <= 8 && Math.floor(high) >= low ? { tick0: 0, dtick: 1 } : {});

const namedTicks = (tickvals, labels) => ({ tickvals, ticktext: labels.map(plain), ticklabeloverflow: "allow" });
