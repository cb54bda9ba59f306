// The pieces that views are made of.

import { h } from "./dom.js";
import { link, refine } from "./route.js";
import { count, few, number, sentence, serviceOf, since, some, span } from "./words.js";

const tones = {
  good: ["converged", "accept", "ok", "fresh", "healthy"],
  busy: ["applying", "closing", "holding", "opening", "changing"],
  warn: ["skipped", "drift", "degraded", "warning", "stale", "held back", "not in the policy", "unmanaged", "would drop"],
  bad: ["failed", "paused", "offline", "drop", "reject", "trouble"],
};

export const toneOf = (word) => Object.keys(tones).find((tone) => tones[tone].includes(word)) ?? "plain";
export const badge = (word) => h("span.badge", { class: toneOf(word) }, word);
export const state = (word) => h("span.state", { class: toneOf(word) }, word);
export const quiet = (...children) => h("span.quiet", children);
export const nothing = () => quiet("–");
export const deviceLink = (name) => h("a", { href: link("fleet", name) }, name);

export function when(time) {
  const ahead = new Date(time) - Date.now();
  const text = ahead > 2000 ? `in ${span(ahead)}` : ahead > -2000 ? "just now" : `${since(time)} ago`;
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, text);
}

export const heading = (title, about, ...tools) =>
  h("header.heading", h("div", h("h1", title), about && h("p.quiet", about)), h("div.tools", tools));

export const card = (title, ...children) => h("section.card", { "data-key": [title].flat()[0]?.textContent ?? [title].flat()[0] }, title && h("h2", title), children);

export const empty = (title, advice, command) => h("div.empty", h("strong", title), advice && h("p", advice), command && h("code", command));

export const note = (tone, ...children) => h("div.note", { class: tone }, h("div", children));

export const problem = (error) => h("div.note.bad.error", { role: "alert" }, sentence(error.message));

export const rest = (shown, total, what) => total > shown && h("p.foot", `And ${count(total - shown, `more ${what}`)}.`);

// table takes columns as [title, cell, class]. On a phone each row folds into a block.
export function table(columns, rows, keyOf = () => null) {
  return h("div.scroll", h("table.list",
    h("thead", h("tr", columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title)))),
    h("tbody", rows.map((row) => h("tr", { "data-key": keyOf(row) },
      columns.map(([title, cell, kind]) => h("td", { class: kind, "data-title": title }, cell(row))))))));
}

// facts takes [title, value] pairs, and leaves out those without a value.
export const facts = (...pairs) => h("dl.facts", pairs.filter(([, value]) => value && value.length !== 0).map(([title, value]) => [h("dt", title), h("dd", value)]));

// tabs takes [title, href, current, count].
export const tabs = (label, items) => h("nav.tabs", { "aria-label": label }, items.map(([title, href, current, n]) =>
  h("a", { href, "aria-current": current && "true" }, title, n != null && h("span.count", number(n)))));

let typing;

// filter is a box that keeps one parameter of the address.
export function filter(name, params, placeholder, reset = {}) {
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && refine({ ...reset, [name]: target.value.trim() }), 200);
  };
  return h("input.filter", { type: "search", name, value: params[name] ?? "", placeholder, "aria-label": placeholder, autocomplete: "off", spellcheck: "false", oninput });
}

export const field = (title, attributes) =>
  h("label.field", h("span", title), h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes }));

export const explainLink = (flow, device) => link("explain", "", { from: flow.source, to: flow.dest, service: serviceOf(flow), device });

// flows lists changes, each behind a mark.
export function flows({ flows, total }, tone, mark) {
  return [
    h("ul.flows", flows.map((c) => h("li",
      h("span.mark", { class: tone, "aria-hidden": "true" }, mark),
      h("div",
        h("div.flow", few(c.source), quiet(" → "), few(c.dest), " ", h("span.service", c.service)),
        h("div.quiet", `On ${few(c.devices, c.devices_total, 3)}, `,
          c.waiting_for ? `waiting for ${some(c.waiting_for, 3) || "the next generation"}` : `because of ${c.cause}`,
          mark === "~" && `; was ${c.before}, is ${c.after}`)),
      h("a.aside", { href: explainLink(c.example), title: "Explain one of these flows as it fares now" }, "Explain")))),
    rest(flows.length, total, "flow"),
  ];
}

export const moves = (list) => list.map((m) =>
  note("busy", h("code", few(m.subnets)), m.subnets.length > 1 ? " move" : " moves", " from zone ", h("strong", m.from), " to zone ", h("strong", m.to), "."));

export const noPolicy = () => card("", empty("No policy yet", "Write one and apply it. This page fills in by itself.", "sluice apply policy.yaml"));
