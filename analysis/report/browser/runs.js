// What belongs to one run or follows the selection: its config, its samples, and the final values.

function pairs(entries) {
  if (!entries.length) return element("p.note", {}, "None recorded.");
  return element("dl", {}, ...entries.map(([key, value]) => element("div", {}, element("dt", {}, key), element("dd", {}, value))));
}

function showConfig() {
  const dialog = byId("config");
  const run = study.runs[findRun(state.config)];
  if (!run) return dialog.close();
  if (dialog.open && dialog.dataset.run === run.key) return;
  dialog.dataset.run = run.key;
  const close = element("button.small", { autofocus: "" }, "Close");
  close.onclick = () => dialog.close();
  const actions = element("span.downloads", {}, element("button.small", { "data-alone": run.key }, "Show alone"), close);
  dialog.replaceChildren(
    element("div.heading", {}, element("h2", {}, run.name, " ", element("span.badge", {}, run.state)), actions),
    element("h3", {}, "Config"), pairs(run.config),
    element("h3", {}, finalsTitle(run)), pairs(run.final),
  );
  if (!dialog.open) dialog.showModal();
}

const finalsTitle = (run) => (run.finished ? "Final values" : "Latest values");

function showSamples() {
  const picker = byId("sampled-run");
  if (!picker) return;
  picker.selectedIndex = Math.max(0, [...picker.options].findIndex((option) => option.value === state.sample));
  all(".answers").forEach((answers, i) => (answers.hidden = i !== picker.selectedIndex));
}

// Shows the final values of the selection that match the search. Returns how many metrics that is.
function showFinals(isWanted, groups) {
  const panel = document.querySelector("[data-panel='Final values']");
  const run = study.runs[findRun(state.run)];
  panel.hidden = byId("run-finals").hidden = true;
  if (!isWanted) return 0;
  if (run) {
    const found = run.final.filter(([name]) => matchesSearch(name));
    byId("run-finals").replaceChildren(element("h3", {}, `${finalsTitle(run)} of ${run.name}`), pairs(found));
    byId("run-finals").hidden = !found.length;
    return found.length;
  }
  const shown = study.groups.map((group) => groups.includes(group));
  const [head, ...rows] = all("tr", panel);
  for (const row of [head, ...rows]) {
    const [name, ...cells] = row.cells;
    cells.forEach((cell, i) => (cell.hidden = !shown[i]));
    row.hidden = row !== head && !(matchesSearch(name.textContent) && cells.some((cell) => !cell.hidden && cell.textContent !== "–"));
  }
  const found = rows.filter((row) => !row.hidden).length;
  panel.hidden = !found;
  return found;
}

on("click", "config", (config) => change({ config }));
on("click", "alone", (key, _, button) => {
  if (button.closest("#legend")) {
    const { label } = study.groups.find((group) => group.runs.includes(findRun(key)));
    return key === state.run ? selectGroups([label]) : change({ run: key });
  }
  // From the list of runs, go to where its curves are.
  const curves = study.tabs.find(([name, metrics]) => name !== "Overview" && metrics.length)?.[0];
  change({ run: key, config: "", tab: state.tab === "Runs" ? (curves ?? "Final values") : state.tab });
});
byId("config").onclose = () => byId("config").open || change({ config: "" });
document.addEventListener("change", ({ target }) => target.id === "sampled-run" && change({ sample: target.value }));
