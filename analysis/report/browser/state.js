// What the reader is looking at. It lives in the address, so that links, reloads and Back all keep it.
// Tabs, groups and runs go by name, since their order changes while a sweep goes on.

let study = JSON.parse(byId("study").textContent);

const DEFAULTS = {
  tab: "Overview", axis: "step", single: false, band: true, smooth: true, log: true,
  show: "best", run: "", config: "", sample: "", search: "", theme: "",
};

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const read = { ...DEFAULTS, groups: given.getAll("group"), zoom: new Map() };
  for (const [key, usual] of Object.entries(DEFAULTS)) {
    if (given.has(key)) read[key] = typeof usual === "boolean" ? given.get(key) === "true" : given.get(key);
  }
  if (!["step", "percent", "time"].includes(read.axis)) read.axis = DEFAULTS.axis;
  for (const entry of given.getAll("zoom")) {
    const [, chart, limits] = entry.match(/^(.*)@([^@]*)$/s) ?? [];
    const [x0, x1, y0, y1] = (limits ?? "").split("_").map(parseFloat);
    const range = (...ends) => (ends.every(Number.isFinite) ? ends : undefined);
    if (chart) read.zoom.set(chart, { x: range(x0, x1), y: range(y0, y1) });
  }
  return read;
}

let state = readState();

function address() {
  const written = new URLSearchParams();
  for (const [key, usual] of Object.entries(DEFAULTS)) if (state[key] !== usual) written.set(key, state[key]);
  for (const label of state.groups) written.append("group", label);
  for (const [chart, { x = ["", ""], y = ["", ""] }] of state.zoom) {
    written.append("zoom", `${chart}@${[...x, ...y].join("_")}`);
  }
  return `#${written}`;
}

// Applies a change and draws it. Back undoes it, unless it `amends` the change before.
function change(changes, amends = false) {
  const before = address();
  Object.assign(state, changes);
  if (address() === before) return;
  history[amends ? "replaceState" : "pushState"](null, "", address());
  draw();
}

const findRun = (key) => study.runs.findIndex((run) => run.key === key);

// The groups to draw, best first. With one run alone, that is its group less the other runs.
function selectedGroups() {
  const run = findRun(state.run);
  if (run >= 0) return [{ ...study.groups.find((group) => group.runs.includes(run)), runs: [run] }];
  if (state.show === "all") return study.groups;
  if (state.show === "best") return study.groups.slice(0, study.shownAtFirst);
  return study.groups.filter((group) => state.groups.includes(group.label));
}

const selectGroups = (labels, amends) => change({ show: "chosen", groups: labels, run: "" }, amends);

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (state.theme ? state.theme === "dark" : prefersDark.matches);
