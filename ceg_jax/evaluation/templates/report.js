// Searches the stories and draws one page of them. Text enters the page only as text nodes, never as markup.
"use strict";

const PAGE_SIZE = 20;
const byId = (id) => document.getElementById(id);
const { stories, systems } = JSON.parse(byId("data").textContent);

const searchable = (texts) => texts.join("\n").toLowerCase();
const storyTexts = stories.map((story, index) =>
  searchable([...story.context, story.target, ...systems.map((system) => system.endings[index])]),
);
const eventTexts = stories.map((_, index) => searchable(systems.flatMap((system) => system.events[index])));

let terms = []; // in lower case
let matches = []; // indices of stories
let first = 0; // the page's first match

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function highlighted(text) {
  if (!terms.length) return [text];
  const escaped = terms.map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const pieces = text.split(new RegExp(`(${escaped.join("|")})`, "i"));
  return pieces.map((piece, place) => (place % 2 ? element("mark", "", piece) : piece));
}

function ending(name, text, colour) {
  const swatch = element("span", "swatch");
  swatch.style.background = colour ?? "";
  return [element("dt", colour ? "" : "gold", swatch, name), element("dd", "", ...highlighted(text))];
}

function eventCell(system, index, place) {
  const text = highlighted(system.events[index][place]);
  const score = system.scores[index][place];
  if (score === undefined) return element("td", "", ...text);
  const kept = system.kept[index].includes(place);
  return element("td", kept ? "kept" : "unread", element("small", "", score.toFixed(2)), ...text);
}

function eventTable(system, index) {
  const { context } = stories[index];
  const titles = ["Relation", ...context.map((_, sentence) => `Sentence ${sentence + 1}`)];
  const rows = system.relations.map((name, relation) => {
    const cells = context.map((_, sentence) => eventCell(system, index, sentence * system.relations.length + relation));
    return element("tr", "", element("th", "", name), ...cells);
  });
  const head = element("thead", "", element("tr", "", ...titles.map((title) => element("th", "", title))));
  return element("div", "scroll", element("table", "events", head, element("tbody", "", ...rows)));
}

function caseStudy(index, place) {
  const { context, target } = stories[index];
  const sentences = context.map((sentence) => element("li", "", ...highlighted(sentence)));
  const endings = systems.flatMap((system) => ending(system.name, system.endings[index], system.colour));
  const story = element(
    "div",
    "story",
    element("ol", "", ...sentences),
    element("dl", "", ...endings, ...ending("gold ending", target)),
  );
  // Events are unfolded where they are the reason for a match, and once at the top to show that they are there.
  const onlyInEvents = terms.filter((term) => !storyTexts[index].includes(term));
  const tables = systems
    .filter((system) => system.events[index].length)
    .map((system, order) => {
      const scored = system.scores[index].length ? ", with their scores; the ending read those in bold" : "";
      const title = element("summary", "", `Events of ${system.name}${scored}`);
      const details = element("details", "", title, eventTable(system, index));
      const text = searchable(system.events[index]);
      details.open = onlyInEvents.some((term) => text.includes(term)) || (place === 0 && order === 0);
      return details;
    });
  return element("article", "card case", element("h3", "", `Story #${index + 1}`), story, ...tables);
}

function show(start) {
  first = start;
  const page = matches.slice(first, first + PAGE_SIZE);
  const [from, to, total] = [first + 1, first + page.length, matches.length].map((n) => n.toLocaleString("en"));
  byId("cases").replaceChildren(...page.map(caseStudy));
  byId("count").textContent = page.length ? `${from} to ${to} of ${total}` : "No story matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_SIZE >= matches.length;
  if (byId("stories").getBoundingClientRect().top < 0) byId("stories").scrollIntoView();
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const number = /^#(\d+)$/.exec(query);
  const inEvents = byId("in-events").checked;
  terms = number ? [] : Array.from(query.matchAll(/"([^"]+)"?|([^\s"]+)/g), (found) => found[1] ?? found[2]);
  const holds = (index, term) => storyTexts[index].includes(term) || (inEvents && eventTexts[index].includes(term));
  matches = [...stories.keys()].filter((index) =>
    number ? index + 1 === Number(number[1]) : terms.every((term) => holds(index, term)),
  );
  show(0);
}

byId("search").addEventListener("input", search);
byId("in-events").addEventListener("change", search);
byId("previous").addEventListener("click", () => show(first - PAGE_SIZE));
byId("next").addEventListener("click", () => show(first + PAGE_SIZE));
byId("search").value = new URLSearchParams(location.search).get("q") ?? "";
search();
