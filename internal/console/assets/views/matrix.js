import { get, lastOf } from "../api.js";
import { h } from "../dom.js";
import { badge, card, empty, note, problem, quiet, rest, when } from "../parts.js";
import { linkWith, refresh } from "../route.js";
import { excerpt, filesOf, placeLink } from "../source.js";
import { count, some } from "../words.js";

const extents = { all: "Everything", some: "Some services", nothing: "Nothing", unjudged: "No device judges it", "too-costly": "Too costly to decide", pending: "Being worked out" };
const signs = { all: "●", some: "◐", nothing: "–", unjudged: "", "too-costly": "?", pending: "…" };

const matrixOf = lastOf((_revision, device, zones) => get("matrix", { device, zones }));

const wordsFor = (p) => (p.extent === "some" ? p.services + (p.narrowed ? "; some of it only for some addresses" : "") : extents[p.extent]);

export async function matrix({ params, summary }) {
  let m;
  try {
    m = await matrixOf(summary.revision, params.device, params.zones);
  } catch (error) {
    if (error.status !== 404) throw error;
    return problem(error);
  }
  if (m.zones.length === 1) return card("", empty("No zone matches", "Give parts of zones' names, with spaces between them."));
  if (m.pending > 0) setTimeout(refresh, 100);
  const dense = m.zones.length > 9;
  const chosen = m.zones.includes(params.source) && m.zones.includes(params.dest) && params;
  const cell = (p, source, dest) => {
    const current = source === chosen.source && dest === chosen.dest;
    const label = `${source} to ${dest}: ${wordsFor(p)}`;
    const entry = current || !chosen && source === m.zones[0] && dest === source;
    return h("td", h("a.cell", { class: `passes-${p.extent}`, href: linkWith({ source, dest }), title: label, "aria-label": label, "aria-current": current && "true", tabindex: entry ? 0 : -1 },
      h("span.sign", signs[p.extent]),
      h("span.text", p.extent === "some" ? p.services.replace(/ \([^)]*\)/g, "") + (p.narrowed ? "*" : "") : p.extent === "all" ? "everything" : signs[p.extent])));
  };
  return [
    m.pending > 0 && note("plain", `Working out ${count(m.pending, "more cell")}…`),
    m.omitted > 0 && note("busy", `${count(m.omitted, "more zone")} did not fit. To see any of them, type their names above.`),
    h("div.beside", { class: dense && "dense" },
      card("",
        h("div.scroll", h("table.matrix", { onkeydown: arrows },
          h("thead", h("tr", h("td.corner", "from ↓  to →"), m.zones.map((zone) => h("th", { scope: "col" }, h("span", zone))))),
          h("tbody", m.rows.map((row, i) => h("tr", h("th", { scope: "row" }, m.zones[i]), row.map((p, j) => cell(p, m.zones[i], m.zones[j]))))))),
        h("div.foot.row", ["all", "some", "nothing", "unjudged"].map((extent) => h("span.key", { class: `passes-${extent}` }, extents[extent])), h("span.text", "* Not all of it for every address"))),
      params.source && params.dest ? await entries(params) : card("", empty("Choose a cell", "It opens the rules that decide there, and their hits. The arrow keys move among the cells."))),
  ];
}

function arrows(event) {
  const [down, right] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
  const cell = event.target.closest("td");
  if (down === undefined || !cell || event.altKey) return;
  event.preventDefault();
  event.currentTarget.rows[cell.parentNode.rowIndex + down]?.cells[cell.cellIndex + right]?.querySelector("a")?.focus();
}

async function entries({ source, dest, device }) {
  const cell = await get("matrix/cell", { source, dest, device });
  const files = await filesOf(cell.revision);
  const hits = ({ hits }) => (!hits ? quiet("no count yet") : [h("strong", count(hits.packets, "hit")), hits.last && quiet(" · ", when(hits.last))]);
  return h("section.card.entries", { "data-reveal": "start" },
    h("h2", source, quiet(" → "), dest),
    h("p.verdict", cell.extent === "unjudged" ? "No device sees these flows. Bind one of the zones, or give a host its addresses." : ["May pass: ", h("strong", wordsFor(cell).replace(/^(Ev|No|Too)/, (s) => s.toLowerCase()))]),
    h("ol", cell.entries.map((e) => h("li",
      h("div.row", badge(e.verdict), h("span.grow", e.services), e.file && h("span", hits(e))),
      e.comment && h("p.comment", e.comment),
      e.file && excerpt(files, e),
      h("div.quiet", e.file ? placeLink(e) : "No entry matches", ` · on ${some(e.devices, 3)}`)))),
    rest(cell.entries.length, cell.entries.length + cell.omitted, "line"),
    cell.entries.length > 0 && h("p.foot", "A flow must pass every device on its way. Hits are a line's total, between any zones."));
}
