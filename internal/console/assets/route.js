// Where the console is: "#/VIEW/NAME?PARAMETERS". All that a view shows follows from that.

import { queryOf } from "./api.js";

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [view, name] = path.split("/");
  return { view: view || "fleet", name: decoded(name ?? ""), params: Object.fromEntries(new URLSearchParams(query)) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export const link = (view, name, params) => `#/${view}${name ? `/${encodeURIComponent(name)}` : ""}${queryOf(params)}`;

// linkWith returns this place with some parameters changed.
export function linkWith(changes) {
  const { view, name, params } = here();
  return link(view, name, { ...params, ...changes });
}

// refine changes parameters without adding to the browser's history, as befits typing.
export const refine = (changes) => location.replace(linkWith(changes));

export const refresh = () => dispatchEvent(new Event("refresh"));
