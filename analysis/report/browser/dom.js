// Small helpers for the document. Users' text goes in as text nodes, never as markup.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// `name` may carry classes, as in "td.number".
function element(name, attributes = {}, ...children) {
  const [kind, ...classes] = name.split(".");
  const made = document.createElement(kind);
  made.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

const dot = (colour) => element("span.dot", { style: `background:${colour}` });

// Handles an event on any element with this data attribute, including those that an update adds.
function on(type, attribute, handle) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(`[data-${attribute}]`);
    if (target) handle(target.dataset[attribute], event, target);
  });
}

// Moves elements into place only if they are not there, since moving one takes the focus from it.
function arrange(parent, children) {
  for (const child of [...(parent?.children ?? [])]) if (!children.includes(child)) child.remove();
  children.forEach((child, i) => parent.children[i] === child || parent.insertBefore(child, parent.children[i]));
}
