"use strict";
// What all pages share. Text reaches the document only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// element("p.soft", {title: "..."}, "text", child, ...). The properties may be left out.
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children.length > 0 && children[0].constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(node, properties);
    Object.assign(node.style, style);
  }
  node.append(...children);
  return node;
}

function fill(node, children) {
  node.replaceChildren();
  for (const child of children) node.append(child);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

function threeDigits(value) {
  return value.toFixed(value >= 99.95 || value === 0 ? 0 : value >= 9.995 ? 1 : 2);
}

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= base - 0.5 && unit + 1 < units.length; unit++) value /= base;
  return [value, units[unit]];
}

function formatTime(microseconds) {
  const [value, unit] = scaled(microseconds, 1000, ["µs", "ms", "s"]);
  return `${threeDigits(value)} ${unit}`;
}

function formatBytes(bytes) {
  const [value, unit] = scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
  return `${value.toFixed(unit === "B" ? 0 : 1)} ${unit}`;
}

function formatRate(rate, of) {
  const [value, prefix] = scaled(rate, 1000, ["", "k", "M", "G", "T", "P"]);
  return `${threeDigits(value)} ${prefix}${of}/s`;
}

const formatCount = (count) => count.toLocaleString("en-US", { maximumFractionDigits: 1 });
const formatShare = (part, whole) => `${(whole > 0 ? (100 * part) / whole : 0).toFixed(1)}%`;

const swatch = (color) => element("span.swatch", { style: { background: color } });

function meter(share, color) {
  return element("span.meter", element("span", { style: { width: `${100 * clamp(share, 0, 1)}%`, background: color } }));
}

function legendEntry(color, label, figure, aside) {
  return element("div", element("p", swatch(color), label), element("p", element("b", figure), element("span.soft", aside)));
}

function showHeader(kind, title, facts, notes) {
  document.title = `${title} · ${kind}`;
  byId("kind").textContent = `Temper · ${kind}`;
  byId("title").textContent = title;
  byId("facts").textContent = facts.filter(Boolean).join(" · ");
  fill(byId("notes"), notes.map((note) => element("p", note)));
}

// `pairs` are [label, value]; a label may be a list of nodes.
function showTooltip(event, title, pairs) {
  const tooltip = byId("tooltip");
  const row = ([label, value]) => element("p.pair", element("span.soft", ...[label].flat()), element("span", value));
  fill(tooltip, [element("p", element("b", title)), ...pairs.map(row)]);
  tooltip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size);
  tooltip.style.left = tooltip.style.top = "0";
  const { offsetWidth, offsetHeight } = tooltip;
  tooltip.style.left = `${beside(event.clientX, offsetWidth, document.documentElement.clientWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

function withTooltip(node, title, pairs) {
  node.addEventListener("pointermove", (event) => showTooltip(event, title, pairs));
  node.addEventListener("pointerleave", hideTooltip);
  return node;
}
