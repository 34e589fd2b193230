// What the page shows, and how it makes nodes and writes numbers. The scripts are served as one.
// Names come from pods and clients. They reach the page only as text nodes and attribute values, never as markup.
const NONE = "\u2013";

const view = {
  status: null,
  window: 120,
  paused: false,
  sort: 1,
  descending: false,
  pods: 16,
  tenants: 8,
  refusals: 8,
  decisions: 8,
  slowest: 3,
  hover: {},
};
const $ = (selector, root = document) => root.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "color") node.style.setProperty("--color", `var(--${value})`);
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, text, title) => html("span", { class: kind, title }, text);
const key = (color) => html("span", { class: "key", color });

const orNone =
  (format) =>
  (value, ...rest) =>
    value == null ? NONE : format(value, ...rest);
const count = orNone((value) => value.toLocaleString("en"));
const short = orNone(new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format);
const percent = orNone((value, digits = 0) => `${(100 * value).toFixed(digits)}%`);
const seconds = orNone((value) => (value < 0.9995 ? `${short(Math.round(value * 1e4) / 10)} ms` : `${short(value)} s`));
const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const target = (row) => (row.rank ? `${row.pod} #${row.rank}` : row.pod);

function duration(value) {
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([size]) => value >= 2 * size) ?? [1, "s"];
  return `${Math.floor(value / size)} ${unit}`;
}

const inWindow = () => `in the last ${duration(view.status.window)}`;

function meter(share, color, label, title) {
  const bar = html("div", { color, style: { width: percent(Math.min(share, 1), 1) } });
  return html("div", { class: "meter", title }, html("div", { class: "track" }, bar), html("span", {}, ...label));
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}
