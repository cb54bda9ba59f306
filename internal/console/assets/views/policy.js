import { get } from "../api.js";
import { h } from "../dom.js";
import { card, filter, heading, tabs } from "../parts.js";
import { link, linkWith } from "../route.js";
import { filesOf } from "../source.js";
import { number } from "../words.js";
import { drawing } from "./map.js";
import { matrix } from "./matrix.js";

export async function policy(app) {
  const { name, params, summary } = app;
  const revision = (name === "text" && parseInt(params.revision)) || summary.revision;
  const content = name === "text" ? await text(revision, params) : name === "map" ? drawing(await get("map", { zones: params.zones })) : await matrix(app);
  return [
    heading("Policy", `Revision ${revision}. To change it, edit its files and apply them.`),
    h("div.toolbar",
      tabs("Forms of the policy", [["Matrix", ""], ["Map", "map"], ["Text", "text"]].map(([title, to]) => [title, link("policy", to, { zones: params.zones }), to === name])),
      h("div.tools", name !== "text" && filter("zones", params, "Only these zones"), !name && filter("device", params, "On one device"))),
    content,
  ];
}

// A policy may have a hundred thousand lines, so only those around one are drawn.
const linesShown = 1000;

async function text(revision, params) {
  const files = await filesOf(revision);
  const file = files.has(params.file) ? params.file : files.keys().next().value;
  const lines = files.get(file) ?? [];
  const line = Math.min(parseInt(params.line) || 0, lines.length);
  const from = Math.max(Math.min(line - linesShown / 2, lines.length - linesShown), 0);
  const to = Math.min(from + linesShown, lines.length);
  return [
    files.size > 1 && tabs("Files", [...files.keys()].map((other) => [other, linkWith({ file: other, line: "" }), other === file])),
    card(file,
      h("div.source", lines.slice(from, to).map((content, i) =>
        h("div", from + i + 1 === line ? { class: "marked", "data-reveal": "center" } : {}, h("span.line", from + i + 1), h("span", content.slice(0, 100_000))))),
      lines.length > linesShown && h("div.foot.pager", h("span", `Lines ${number(from + 1)}–${number(to)} of ${number(lines.length)}`),
        h("a.button", { href: from > 0 && linkWith({ line: from }) }, "Earlier"), h("a.button", { href: to < lines.length && linkWith({ line: to + 1 }) }, "Later"))),
  ];
}
