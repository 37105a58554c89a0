// The tabs, the search, the options and the legend: what they show, and what they do by mouse and keyboard.

function showLegend(groups) {
  const shown = new Set(groups.map((group) => group.label));
  const alone = findRun(state.run);
  const hint = "Click or Enter: hide or show. Double-click or Shift+Enter: show alone.";
  // One group's runs are listed too, so that each is a click away.
  const runs = groups.length === 1 ? study.groups.find((group) => shown.has(group.label)).runs : [];
  const legend = byId("legend");
  const reuse = (button) => [...legend.children].find((old) => old.dataset.id === button.dataset.id) ?? button;
  const buttons = [
    ...study.legend.map((i) => study.groups[i]).map(({ label, short, colour }) =>
      element("button", { "data-group": label, "data-id": colour + short, title: `${label}\n${hint}` }, dot(colour), short)),
    ...runs.map((i) => study.runs[i]).map(({ key, name }) =>
      element("button.run", { "data-alone": key, "data-id": key, title: "Show this run alone" }, name)),
  ].map(reuse);
  arrange(legend, buttons);
  const focused = buttons.includes(document.activeElement) ? document.activeElement : buttons[0];
  for (const button of buttons) {
    const { group, alone: key } = button.dataset;
    button.setAttribute("aria-pressed", key === undefined ? shown.has(group) : key === state.run);
    button.tabIndex = button === focused ? 0 : -1;
  }

  const total = study.groups.length;
  const which = state.show === "best" && groups.length < total ? "the best " : "";
  const text = groups.length === total ? plural(total, "group") : `Showing ${which}${groups.length} of ${total} groups`;
  const config = element("button.link", { "data-config": state.run }, "its config");
  byId("shown").replaceChildren(...(alone < 0 ? [text] : [`Only ${study.runs[alone].name} (`, config, ")"]));
  Object.assign(document.querySelector("[data-select=best]"), {
    hidden: total <= study.shownAtFirst, textContent: `Best ${study.shownAtFirst}`,
  });
}

function showControls(tab, groups) {
  for (const button of all("[data-tab]")) {
    button.setAttribute("aria-selected", button.dataset.tab === tab && !state.search);
    button.tabIndex = button.dataset.tab === tab ? 0 : -1;
  }
  all("[data-axis]").forEach((button) => button.setAttribute("aria-pressed", button.dataset.axis === state.axis));
  all("[data-option]").forEach((button) => button.setAttribute("aria-pressed", state[button.dataset.option]));
  if (byId("search").value !== state.search) byId("search").value = state.search;
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  byId("theme").textContent = isDark() ? "Light theme" : "Dark theme";
  showLegend(groups);
}

// Whether a metric's name has every word of the search.
const matchesSearch = (name) => state.search.toLowerCase().split(/\s+/).every((word) => name.toLowerCase().includes(word));

// Moves the focus along a row of buttons. Returns the button that then has it.
function rove(event, button) {
  const row = [...button.parentElement.children];
  const at = row.indexOf(button);
  const to = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: -1 }[event.key];
  if (to === undefined || event.altKey || event.metaKey) return null;
  event.preventDefault();
  const next = row.at(to % row.length);
  for (const each of row) each.tabIndex = each === next ? 0 : -1;
  next.focus();
  return next;
}

function toggleGroup(label, amends) {
  const shown = selectedGroups().map((group) => group.label);
  selectGroups(shown.includes(label) ? shown.filter((other) => other !== label) : [...shown, label], amends);
}

function showGroupAlone(label, amends) {
  const shown = selectedGroups();
  if (shown.length === 1 && shown[0].label === label && !state.run) change({ show: "all", groups: [] }, amends);
  else selectGroups([label], amends);
}

on("click", "tab", (tab) => change({ tab, search: "" }));
on("keydown", "tab", (_, event, button) => rove(event, button)?.click());
on("click", "axis", (axis) => change({ axis }));
on("click", "option", (option) => change({ [option]: !state[option] }));
on("click", "select", (show) => change({ show, groups: [], run: "" }));
// The clicks of a double-click undo each other, and leave one entry in the history.
on("click", "group", (label, event) => (event.shiftKey ? showGroupAlone(label) : toggleGroup(label, event.detail > 1)));
on("dblclick", "group", (label) => showGroupAlone(label, true));
on("keydown", "id", (_, event, button) => {
  if (event.key !== "Enter" || !event.shiftKey || !("group" in button.dataset)) return rove(event, button);
  event.preventDefault();
  showGroupAlone(button.dataset.group);
});
byId("search").oninput = ({ target }) => change({ search: target.value }, Boolean(state.search));
byId("theme").onclick = () => change({ theme: isDark() ? "light" : "dark" }, true);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  byId("search").focus();
});
