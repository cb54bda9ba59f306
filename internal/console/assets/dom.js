// Elements are built here and nowhere else. A child that is not a node becomes text.

const handlers = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];

function fill(element, classes, children) {
  const first = children[0];
  const attributes = first?.constructor === Object ? children.shift() : {};
  element.append(...nodes(children));
  for (const [name, value] of Object.entries(attributes)) {
    if (handlers.includes(name)) element[name] = value;
    else if (name === "class") classes.push(value);
    else if (name === "value" && element.matches("input, select")) element.value = element.dataset.value = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.some(Boolean)) element.setAttribute("class", classes.filter(Boolean).join(" "));
  return element;
}

const nodes = (children) =>
  children.flat(Infinity).filter((c) => c != null && c !== false && c !== "").map((c) => (c instanceof Node ? c : document.createTextNode(c)));

// h("a.quiet", {href}, "text", child) makes an HTML element, and svg one of a drawing.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

// show makes a parent's children like new ones. It keeps the nodes that it can, so that a refresh
// disturbs no focus, selection, scrolling or half-typed text.
export function show(parent, ...children) {
  const focused = document.activeElement;
  updateChildren(parent, nodes(children));
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

// A node takes the place of the next unused one of its kind: its tag, its first class and its data-key.
const kindOf = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;

function updateChildren(parent, wanted) {
  const unused = Map.groupBy(parent.childNodes, kindOf);
  const kept = wanted.map((node) => {
    const old = unused.get(kindOf(node))?.shift();
    if (old) update(old, node);
    return old ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  const revalued = old.dataset.value !== node.dataset.value && old !== document.activeElement;
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of handlers) old[name] = node[name];
  updateChildren(old, [...node.childNodes]);
  if (revalued) old.value = node.dataset.value ?? "";
}
