// Draws the page from its state. A chart is built only while its tab is open.

const MAX_SEARCH_CHARTS = 48;
let drawing = 0;

function curveCard(chart) {
  const card = cardFor(`curve ${chart.metric}`, chart.metric);
  const zoomKey = state.axis === "step" ? chart.metric : `${chart.metric} by ${state.axis}`;
  return Object.assign(card, { zoomKey, build: (view) => curveFigure(chart, view) });
}

function finalCard(sweep) {
  const card = cardFor(`final ${sweep.title}`, sweep.title);
  return Object.assign(card, { zoomKey: sweep.title, build: (view) => finalFigure(sweep, view) });
}

function explainOmissions({ groups, curves, matches, finals, isSelectable }) {
  const empty = curves.filter((card) => !card.figure).length;
  const reason = state.axis === "time" ? "no data or no times" : "no data";
  if (isSelectable && !groups.length && study.groups.length) return "No group is selected.";
  if (state.search && !matches && !finals) return `No metric matches “${state.search}”.`;
  if (isSelectable && !matches && !finals) return "The selection has no final values.";
  return [
    matches > curves.length && `These are the first ${curves.length} of ${matches} charts that match.`,
    empty && `Not shown: ${plural(empty, "chart")} with ${reason} for this selection.`,
  ].filter(Boolean).join(" ");
}

async function draw() {
  const turn = ++drawing;
  document.body.dataset.drawn = "false";
  const tabs = new Map(study.tabs);
  const tab = tabs.has(state.tab) ? state.tab : DEFAULTS.tab;
  const panel = state.search ? null : tab;
  const groups = selectedGroups();
  const metrics = state.search ? [...new Set([...tabs.values()].flat())].filter(matchesSearch) : tabs.get(tab);
  const charts = new Map(study.charts.map((chart) => [chart.metric, chart]));
  const curves = metrics.slice(0, state.search ? MAX_SEARCH_CHARTS : Infinity).map((name) => curveCard(charts.get(name)));
  const sweeps = panel === "Overview" && byId("sweeps") ? study.sweeps.map(finalCard) : [];
  const wantsFinals = panel === null || panel === "Final values";
  const isSelectable = curves.length > 0 || wantsFinals;

  hideReadout();
  showControls(tab, groups);
  all("#above .panel").forEach((each) => (each.hidden = each.dataset.panel !== panel));
  showSamples();
  showConfig();
  const finals = showFinals(wantsFinals, groups);
  byId("controls").hidden = !isSelectable;
  byId("options").hidden = !curves.length;
  byId("omitted").textContent = "";
  dropCardsExcept([...sweeps, ...curves]);
  // The first two charts of final values stand beside the ranking.
  arrange(byId("first-sweep"), sweeps.slice(0, 2).map((card) => card.element));
  arrange(byId("sweeps"), sweeps.slice(2).map((card) => card.element));
  arrange(byId("charts"), curves.map((card) => card.element));

  const theme = isDark() ? DARK : LIGHT;
  const { axis, band, smooth, log } = state;
  const view = { theme, groups, axis, band, smooth, log, single: state.single || findRun(state.run) >= 0 };
  for (const card of [...sweeps, ...curves]) {
    // Clicks are answered between charts.
    if (await drawCard(card, sweeps.includes(card) ? { theme } : view)) await new Promise((resume) => setTimeout(resume));
    if (turn !== drawing) return;
  }
  byId("omitted").textContent = explainOmissions({ groups, curves, matches: metrics.length, finals, isSelectable });
  document.body.dataset.drawn = "true";
}

addEventListener("popstate", () => {
  state = readState();
  draw();
});
prefersDark.addEventListener("change", draw);
draw().then(() => history.state?.scrollY && scrollTo(0, history.state.scrollY));
if (following) follow();
