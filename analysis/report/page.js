// Tabs and controls. A tab's data is parsed, and its charts are drawn, only when it is opened.

const GROUPS_SHOWN_AT_FIRST = 12;
const CONFIG = {
  responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]],
  toImageButtonOptions: { scale: 2 },
};

const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const study = JSON.parse(byId("study").textContent);
const state = {
  tab: 0, axis: "step", single: false, band: true, smooth: true, log: true,
  shown: new Set([...study.groups.keys()].slice(0, GROUPS_SHOWN_AT_FIRST)),
};
let opened = { tab: null };
let drawing = 0;

function element(name, className, text = "") {
  return Object.assign(document.createElement(name), { className, textContent: text });
}

function addCard(parent, title) {
  const card = parent.appendChild(element("div", "card chart"));
  const heading = card.appendChild(element("div", "heading"));
  heading.append(element("h3", "", title), element("span", "note"));
  card.append(element("div", "plot"));
  return card;
}

function show(card, figure) {
  const note = card.querySelector(".note");
  note.textContent = figure.notes.join(" · ");
  note.classList.toggle("alarm", Boolean(figure.alarm));
  return Plotly.react(card.querySelector(".plot"), figure.data, figure.layout, CONFIG);
}

function clear(parent) {
  parent?.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  parent?.replaceChildren();
}

function open(tab) {
  ["charts", "sweeps", "first-sweep"].map(byId).forEach(clear);
  const { axes, charts } = JSON.parse(byId(`tab-${tab}`).textContent);
  const decoded = [];
  const sweeps = tab === 0 && byId("sweeps") ? study.sweeps : [];
  // The first two charts of final values stand beside the ranking.
  const home = (i) => byId(i < 2 ? "first-sweep" : "sweeps");
  return {
    tab,
    axes: (i) => (decoded[i] ??= decode(axes[i], Float64Array)),
    sweeps: sweeps.map((sweep, i) => [addCard(home(i), `Final ${sweep.metric}`), sweep]),
    charts: charts.map((chart) => [addCard(byId("charts"), chart.metric), chart]),
  };
}

async function draw() {
  const turn = ++drawing;
  document.body.dataset.drawn = "false";
  all(".panel").forEach((panel, i) => (panel.hidden = i !== state.tab));
  all("[data-tab]").forEach((b) => b.setAttribute("aria-selected", Number(b.dataset.tab) === state.tab));
  all("[data-axis]").forEach((b) => b.setAttribute("aria-pressed", b.dataset.axis === state.axis));
  all("[data-option]").forEach((b) => b.setAttribute("aria-pressed", state[b.dataset.option]));
  all("[data-group]").forEach((b) => b.setAttribute("aria-pressed", state.shown.has(Number(b.dataset.group))));
  if (opened.tab !== state.tab) opened = open(state.tab);
  byId("controls").hidden = opened.charts.length === 0;

  const view = { ...state, groups: study.groups.filter((_, i) => state.shown.has(i)) };
  const jobs = [
    ...opened.sweeps.map(([card, sweep]) => () => show(card, sweepFigure(sweep, study))),
    ...opened.charts.map(([card, chart]) => () => show(card, curveFigure(chart, opened.axes, study, view))),
  ];
  for (const job of jobs) {
    await job();
    await new Promise((resume) => setTimeout(resume)); // clicks are answered between charts
    if (turn !== drawing) return;
  }
  document.body.dataset.drawn = "true";
}

function on(event, attribute, change) {
  for (const button of all(`[data-${attribute}]`)) {
    button.addEventListener(event, () => {
      change(button.dataset[attribute]);
      draw();
    });
  }
}

on("click", "tab", (tab) => (state.tab = Number(tab)));
on("click", "axis", (axis) => (state.axis = axis));
on("click", "option", (option) => (state[option] = !state[option]));
on("click", "group", (group) => state.shown.delete(Number(group)) || state.shown.add(Number(group)));
on("dblclick", "group", (group) => {
  const alone = state.shown.size === 1 && state.shown.has(Number(group));
  state.shown = new Set(alone ? study.groups.keys() : [Number(group)]);
});
byId("sampled-run")?.addEventListener("change", ({ target }) => {
  all(".answers").forEach((answers, i) => (answers.hidden = i !== target.selectedIndex));
});
draw();
