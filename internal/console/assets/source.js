// The text of the policy.

import { get, lastOf } from "./api.js";
import { h } from "./dom.js";
import { link } from "./route.js";

// filesOf returns a revision's files by name, each as its lines.
export const filesOf = lastOf(async (revision) => {
  const { files } = await get("policy", { revision });
  return new Map(files.map((file) => [file.name, file.text.replace(/\r?\n$/, "").split(/\r?\n/)]));
});

export const placeLink = ({ file, line }) => h("a.place", { href: link("policy", "text", { file, line }) }, `${file}:${line}`);

// excerpt shows the entry that starts at a place: its line, and those that are indented under it.
export function excerpt(files, { file, line, column }) {
  const lines = files.get(file);
  if (!lines?.[line - 1]) return null;
  const entry = [lines[line - 1].slice(column - 1)];
  for (const next of lines.slice(line, line + 8)) {
    if (next.search(/\S/) < column - 1 || next.search(/\S/) === column - 1 && /^[{[]/.test(entry[0])) break;
    entry.push(next.slice(column - 1));
  }
  const text = entry.join("\n");
  return h("pre.excerpt", text.length > 400 ? `${text.slice(0, 400)}…` : text);
}
