// The card around a chart. It lasts while its chart is on the page, and is redrawn only if that has changed.

const PLOTLY_CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false };
const cards = new Map();
const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect: { width, height } } of entries) {
    const drawn = target._fullLayout;
    const differs = drawn && Math.abs(drawn.width - width) + Math.abs(drawn.height - height) > 2;
    if (width && differs) Plotly.Plots.resize(target);
  }
});

function cardFor(id, title) {
  if (cards.has(id)) return cards.get(id);
  const card = {
    title, plot: element("div.plot"), note: element("span.note"), cursor: element("div.cursor", { hidden: "" }),
    reset: element("button.small", { hidden: "" }, "Reset zoom"),
  };
  const downloads = ["PNG", "SVG", "CSV"].map((format) => {
    const button = element("button.small", { "aria-label": `Download ${title} as ${format}` }, format);
    button.onclick = () => exportChart(card, format.toLowerCase());
    return button;
  });
  const label = `${title}. The arrow keys read its values; plus, minus and zero zoom.`;
  const frame = element("div.frame", { tabindex: 0, role: "application", "aria-label": label }, card.plot, card.cursor);
  const heading = element("div.heading", {}, element("h3", {}, title), element("span.downloads", {}, card.reset, ...downloads));
  card.element = element("div.card.chart", {}, heading, card.note, frame);

  const isDrawn = () => card.figure && card.plot._fullLayout;
  frame.onmousemove = (event) => isDrawn() && readUnderPointer(card, event);
  frame.onkeydown = (event) => isDrawn() && (zoomByKey(card, event) || readByKey(card, event));
  frame.onmouseleave = frame.onblur = hideReadout;
  card.reset.onclick = () => setZoom(card, undefined);
  resizing.observe(card.plot);
  return cards.set(id, card).get(id);
}

function dropCardsExcept(kept) {
  for (const [id, card] of cards) {
    if (kept.includes(card)) continue;
    resizing.unobserve(card.plot);
    Plotly.purge(card.plot);
    cards.delete(id);
  }
}

// Resolves to whether there was anything to do.
async function drawCard(card, view) {
  card.view = { ...view, zoom: state.zoom.get(card.zoomKey) };
  const inputs = JSON.stringify(card.view);
  if (card.inputs === inputs && card.study === study) return false;
  const figure = card.build(card.view);
  Object.assign(card, { inputs, study, figure });
  card.element.hidden = !figure;
  if (!figure) return true;
  card.note.textContent = figure.notes.join(" · ");
  card.note.classList.toggle("alarm", Boolean(figure.alarm));
  card.reset.hidden = !card.view.zoom;
  card.element.style.setProperty("--least-height", `${figure.height ?? 0}px`);
  const isNew = !card.plot.on;
  await Plotly.react(card.plot, figure.data, figure.layout, PLOTLY_CONFIG);
  if (isNew) {
    card.plot.on?.("plotly_relayout", (moved) => zoomByDrag(card, moved));
    card.plot.on?.("plotly_doubleclick", () => setZoom(card, undefined));
  }
  return true;
}

// A zoom is held in the data's own units, so that it outlasts a change of scale or of time unit.
function setZoom(card, ranges) {
  const zoom = new Map(state.zoom);
  if (ranges) zoom.set(card.zoomKey, { ...zoom.get(card.zoomKey), ...ranges });
  else zoom.delete(card.zoomKey);
  change({ zoom });
}

function inDataUnits(card, name, range) {
  const isLog = card.plot._fullLayout[`${name}axis`].type === "log";
  const unit = name === "x" ? (card.figure.xUnit ?? 1) : 1;
  const ends = range.map((end) => (isLog ? 10 ** end : end) * unit);
  const digits = 4 + Math.ceil(Math.log10(Math.max(...ends.map(Math.abs)) / Math.abs(ends[1] - ends[0])));
  return ends.map((end) => rounded(end, Math.min(digits, 17)));
}

function zoomByDrag(card, moved) {
  const names = ["x", "y"].filter((name) => Object.keys(moved).some((key) => key.startsWith(`${name}axis.range`)));
  const range = (name) => inDataUnits(card, name, card.plot._fullLayout[`${name}axis`].range);
  if (names.length) setZoom(card, Object.fromEntries(names.map((name) => [name, range(name)])));
}

// Zooms along x, around the value that was read last. Returns whether the key was one of these.
function zoomByKey(card, { key, ctrlKey, metaKey }) {
  const { xaxis } = card.plot._fullLayout;
  const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[key];
  if (!factor || ctrlKey || metaKey || xaxis.fixedrange) return false;
  const centre = card.stop?.x === undefined ? (xaxis.range[0] + xaxis.range[1]) / 2 : xaxis.d2l(card.stop.x);
  const range = xaxis.range.map((end) => centre + factor * (end - centre));
  setZoom(card, factor === Infinity ? undefined : { x: inDataUnits(card, "x", range) });
  return true;
}
