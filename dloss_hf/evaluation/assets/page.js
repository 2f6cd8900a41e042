"use strict";
// Reports reach the document through textContent only. One page of rows exists at a time.
const PAGE_SIZE = 25;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("report-data").textContent);
const findings = data.findings.map(([organ, concept]) => ({ organ, concept }));

const texts = data.texts.map((pieces) => ({
  pieces,
  plain: pieces.map((piece) => (Array.isArray(piece) ? piece[0] : piece)).join("").toLowerCase(),
  stated: [...new Set(pieces.filter(Array.isArray).flatMap((piece) => piece.slice(1)))],
}));
const rows = data.rows.map(([id, organ, group, reference, baseline, candidate, truth]) => ({
  id, organ, group, truth,
  reference: texts[reference], baseline: texts[baseline], candidate: texts[candidate],
}));
let matches = rows;
let first = 0;

const involved = (row) => [...row.truth, ...row.baseline.stated, ...row.candidate.stated];

function judged(row, text, wanted = () => true) {
  const stated = text.stated.filter(wanted);
  return {
    correct: stated.filter((finding) => row.truth.includes(finding)),
    missed: row.truth.filter((finding) => wanted(finding) && !stated.includes(finding)),
    invented: stated.filter((finding) => !row.truth.includes(finding)),
  };
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function cell(text, kindOf, tags) {
  const pieces = text.pieces.map((piece) => {
    if (!Array.isArray(piece)) return piece;
    const [words, ...stated] = piece;
    const mark = element("mark", kindOf(stated), words);
    mark.title = stated.map((finding) => findings[finding].concept).join(", ");
    return mark;
  });
  const marks = Object.entries(tags).flatMap(([kind, list]) =>
    list.map((finding) => element("mark", kind, `${kind}: ${findings[finding].concept}`)));
  return element("td", "", element("div", "text", ...pieces), element("div", "tags", ...marks));
}

function tableRow(row) {
  const isTrue = (stated) => stated.some((finding) => row.truth.includes(finding));
  const side = (text) => cell(text, (stated) => (isTrue(stated) ? "correct" : "invented"), judged(row, text));
  const about = [row.organ, row.group].filter(Boolean).map((name) => element("div", "quiet", name));
  const reference = cell(row.reference, () => "true", { true: row.truth });
  return element("tr", "", element("th", "", row.id, ...about), reference, side(row.baseline), side(row.candidate));
}

function draw() {
  const shown = matches.slice(first, first + PAGE_SIZE);
  const number = (value) => value.toLocaleString("en");
  byId("rows").replaceChildren(...shown.map(tableRow));
  byId("position").textContent = shown.length
    ? `${number(first + 1)}–${number(first + shown.length)} of ${number(matches.length)}`
    : "No row matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_SIZE >= matches.length;
}

function passes(row, show, wanted) {
  if (!show) return true;
  if (show === "differ") return row.baseline !== row.candidate;
  const [before, after] = [row.baseline, row.candidate].map((text) => judged(row, text, wanted));
  const errors = (side) => side.missed.length + side.invented.length;
  if (show === "better") return errors(after) < errors(before);
  if (show === "worse") return errors(after) > errors(before);
  return after[show].length > 0;
}

function filter() {
  const [group, organ, finding, show] = ["group", "organ", "finding", "show"].map((id) => byId(id).value);
  const search = byId("search").value.trim().toLowerCase();
  const wanted = (one) => (!organ || findings[one].organ === organ) && (!finding || one === Number(finding));
  const isAbout = (row) => (!finding && (!organ || row.organ === organ)) || involved(row).some(wanted);
  const holdsSearch = (row) => row.id.toLowerCase().includes(search)
    || [row.reference, row.baseline, row.candidate].some((text) => text.plain.includes(search));
  matches = rows.filter((row) =>
    (!group || row.group === group) && isAbout(row) && passes(row, show, wanted) && holdsSearch(row));
  first = 0;
  draw();
}

function offer(id, options) {
  const select = byId(id);
  select.replaceChildren(select.options[0]);
  options.sort(([a], [b]) => a.localeCompare(b)).forEach(([label, value]) => select.add(new Option(label, value)));
  select.value = "";
  select.parentElement.hidden = options.length === 0;
}

const distinct = (names) => [...new Set(names)].filter(Boolean).map((name) => [name, name]);
const occurring = [...new Set(rows.flatMap(involved))];

function offerFindings() {
  const organ = byId("organ").value;
  const label = ({ concept, organ: home }) => (organ ? concept : `${concept} (${home})`);
  const ofOrgan = occurring.filter((one) => !organ || findings[one].organ === organ);
  offer("finding", ofOrgan.map((one) => [label(findings[one]), one]));
}

function showOnly({ organ, concept }) {
  byId("organ").value = organ;
  offerFindings();
  const finding = findings.findIndex((one) => one.organ === organ && one.concept === concept);
  if (concept) byId("finding").value = finding;
  filter();
  // Only a later seed stated it, and this list shows the first.
  if (concept && !occurring.includes(finding)) {
    matches = [];
    draw();
  }
}

offer("group", distinct(rows.map((row) => row.group)));
offer("organ", distinct([...rows.map((row) => row.organ), ...findings.map((one) => one.organ)]));
offerFindings();
byId("organ").addEventListener("change", offerFindings);
for (const id of ["group", "organ", "finding", "show"]) byId(id).addEventListener("change", filter);
byId("search").addEventListener("input", filter);
for (const [id, step] of [["previous", -PAGE_SIZE], ["next", PAGE_SIZE]]) {
  byId(id).addEventListener("click", () => { first += step; draw(); });
}
for (const link of document.querySelectorAll(".rates a")) {
  link.addEventListener("click", () => showOnly(link.closest("tr").dataset));
}
draw();
