// Follows a report that is being kept current, and swaps in what has changed. See live.py for the files.

const POLL_MILLISECONDS = 1000;
const following = JSON.parse(byId("following").textContent);
const partsShown = {};

// Resolves to whether the file was there.
function loadScript(file) {
  return new Promise((resolve) => {
    const script = element("script", { src: `${file}?${Date.now()}` });
    script.onload = script.onerror = ({ type }) => (script.remove(), resolve(type === "load"));
    document.head.append(script);
  });
}

function showLiveness(text, isWell) {
  byId("live").replaceChildren(element(`span.badge.${isWell ? "good" : "unsure"}`, {}, isWell ? "Live" : "Not live"), ` ${text}`);
}

let latestStamp = null;
window.onStamp = (stamp) => (latestStamp = stamp);

window.onUpdate = (revision, parts, data) => {
  const { scrollX, scrollY } = window;
  const focused = document.activeElement;
  [following.revision, study, document.title] = [revision, data, data.title];
  for (const [id, html] of Object.entries(parts)) {
    if (partsShown[id] !== html) replacePart(byId(id), (partsShown[id] = html));
  }
  draw();
  if (focused.isConnected) focused.focus({ preventScroll: true });
  scrollTo(scrollX, scrollY);
};

// Keeps the focus, and how far each table is scrolled. Python has escaped the users' text in `html`.
function replacePart(part, html) {
  const focusable = () => all("button, select, .scroll", part);
  const before = focusable();
  const focused = before.includes(document.activeElement) && document.activeElement;
  const scrolled = all(".scroll", part).map((box) => [box.scrollLeft, box.scrollTop]);
  const open = all(".panel:not([hidden])", part).map((panel) => panel.dataset.panel);
  part.innerHTML = html;
  all(".panel", part).forEach((panel) => (panel.hidden = !open.includes(panel.dataset.panel)));
  all(".scroll", part).forEach((box, i) => box.scrollTo(...(scrolled[i] ?? [0, 0])));
  if (!focused) return;
  const same = focusable().find((each) => each.textContent === focused.textContent && each.ariaLabel === focused.ariaLabel);
  (same ?? focusable()[before.indexOf(focused)])?.focus({ preventScroll: true });
}

async function follow() {
  const [stampFile, updateFile] = following.files;
  latestStamp = null;
  await loadScript(stampFile);
  const stamp = latestStamp;
  const isNew = stamp?.revision && stamp.revision !== following.revision;
  if (stamp?.ended && isNew) {
    // The last page stands alone, and takes its view from the address. A copy of an older one reloads only once.
    if (history.state?.reloadedFor !== stamp.revision) {
      history.replaceState({ reloadedFor: stamp.revision, scrollY }, "");
      return location.reload();
    }
  }
  if (!stamp || stamp.ended) {
    showLiveness("Nothing is updating this page.", false);
  } else {
    // Not in the middle of a drag.
    const isBusy = document.querySelector(".dragcover");
    if (isNew && !isBusy) await loadScript(updateFile);
    const time = new Date(1000 * stamp.time).toLocaleTimeString();
    const isLate = Date.now() / 1000 - stamp.time > 3 * stamp.seconds + 60;
    showLiveness(isLate ? `Not updated since ${time}.` : (stamp.problem ?? `Updated ${time}`), !isLate && !stamp.problem);
  }
  setTimeout(follow, POLL_MILLISECONDS * (stamp ? 1 : 10));
}
