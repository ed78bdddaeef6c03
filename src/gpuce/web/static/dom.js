// Making and updating elements. A string only ever becomes a text node or an attribute's value.

const byId = (id) => document.getElementById(id);
const SVG_TAGS = new Set(["svg", "rect", "path"]);
const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** `selector` is a tag with any classes, as in "p.dim". Children that are null or false are left out. */
function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

/** Changes only what differs, so that a refresh disturbs no focus, selection or scrolling. */
function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((fresh, place) => {
    const node = old[place];
    if (!node) parent.append(fresh);
    else if (node.nodeName !== fresh.nodeName || node.id !== fresh.id) node.replaceWith(fresh);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
      else node.data = fresh.data;
    } else {
      for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
      for (const { name, value } of fresh.attributes) node.setAttribute(name, value);
      update(node, [...fresh.childNodes]);
    }
  });
  old.slice(children.length).forEach((node) => node.remove());
}

const badge = (state) => el(`span.badge.${state}`, {}, state);
const heading = (...children) => el("div.heading", {}, children);
const panel = (title, aside, ...children) =>
  el("section.panel", {}, heading(el("h2", {}, title), el("span.dim", {}, aside)), children);
const notes = (texts) => texts.map((text) => el("p.note", {}, text));

function bar(fraction) {
  const filled = el("rect", { width: `${100 * (fraction || 0)}%`, height: "100%" });
  return el("svg.bar", { "aria-hidden": true }, filled);
}

/** Terms and their values. Those with no value are left out. */
function terms(kind, values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return el(`dl.${kind}`, {}, known.map(([term, value]) => el("div", {}, el("dt", {}, term), el("dd", {}, value))));
}

/** Each column is its title, its class, and a function from a row to the cell's content. */
function table(columns, rows) {
  const titles = columns.map(([title, kind]) => el("th", { class: kind, scope: "col" }, title));
  const cells = (row) => columns.map(([title, kind, cell]) => el("td", { class: kind, "data-label": title }, cell(row)));
  return el("table", {}, el("thead", {}, el("tr", {}, titles)), el("tbody", {}, rows.map((row) => el("tr", {}, cells(row)))));
}

/** Links that each set one parameter of the page's address. `options` maps its values to their labels. */
function choices(path, query, name, chosen, options) {
  const links = Object.entries(options).map(([value, label]) => {
    const changed = new URLSearchParams({ ...query, [name]: value });
    return el("a", { href: `#${path}?${changed}`, "aria-current": value === chosen }, label);
  });
  return el("div.choices", {}, links);
}
