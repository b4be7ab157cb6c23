const $ = id => document.getElementById(id);
const LONGEST_SIDE = 1024, PATIENCE = 20000, LOOK_EVERY = 3000, RECENT = 10, SPARE_ROWS = 1, OFF_MENU = "off-menu";
let health = {}, menu = [];
// All that belongs to the photo on show: `photo`, `answer`, a tray's `bill`, and the correction that was `saved`.
// A new photo gets a new object, so a late reply can only change one that is no longer shown.
let turn = {};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);  // Strings become text, never markup.
  return made;
}

function tell(text, {retry = null, undo = null} = {}) {
  Object.assign($("notice"), {textContent: text, className: retry ? "warning" : ""});
  Object.assign($("retry"), {hidden: !retry, onclick: retry});
  Object.assign($("undo"), {hidden: !undo, onclick: undo});
}

// The service

async function ask(method, path, ...fields) {
  const body = new FormData(), key = String.fromCharCode(...new TextEncoder().encode(localStorage.apiKey ?? ""));
  fields.forEach(field => body.append(...field));
  const limit = new AbortController(), timer = setTimeout(() => limit.abort(), PATIENCE);
  const headers = {"X-API-Key": key, "X-Forwarded-Host": location.host};
  const options = {method, body: fields.length ? body : null, headers, signal: limit.signal, cache: "no-store"};
  const response = await fetch(path, options).catch(() => null), answer = await response?.json().catch(() => null);
  clearTimeout(timer);
  if (response?.ok && answer) return answer;
  if (response?.status === 401) $("unlock").hidden = false;
  throw new Error(
    limit.signal.aborted ? "The service took too long to answer."
    : !response ? "The service cannot be reached. Check the network."
    : response.status === 401 ? (key ? "That key is not the right one." : "")
    : typeof answer?.error === "string" ? answer.error : `The service is not available (status ${response.status}).`);
}

async function refreshMenu() {
  try {
    const now = await ask("GET", "healthz");
    if (now.menu === health.menu) return;
    [menu, health] = [(await ask("GET", "menu")).map(dish => dish.name), now];
    $("unlock").hidden = true;
    if (!turn.file) tell("");
    showMenu();
    showRecent();
  } catch (error) {
    if (!health.menu && !turn.file) tell(error.message);
  }
}

// A photo and its answer

// Upright, and no larger than a model can use. A format that this browser cannot read is sent as it is.
async function shrink(own) {
  const bitmap = await createImageBitmap(own.file).catch(() => null);
  if (!bitmap) return own.file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map(side => Math.ceil(side * scale));
  own.canvas = element("canvas", {id: "preview", width, height, role: "img", ariaLabel: "Your photo"});
  const pen = Object.assign(own.canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  if (own === turn) $("picture").replaceChildren(own.canvas);
  return scale === 1 && own.file.size < 1e6 ? own.file : new Promise(done => own.canvas.toBlob(done, "image/jpeg", 0.92));
}

async function recognise(file) {
  if (!file) return;
  const own = turn = {file};
  for (const id of ["picture", "guesses", "bill"]) $(id).replaceChildren();
  $("dish").value = "";
  $("reveal").hidden = true;
  announce("Looking…");
  tell("");
  try {
    own.photo = await shrink(own);
    own.answer = await ask("POST", "predict", ["photo", own.photo]);
    if (own !== turn) return;
    own.answer.items ? showTray(own.answer) : showDish(own.answer);
    refreshMenu();
  } catch (error) {
    if (own !== turn) return;
    announce("No answer");
    tell(error.message, {retry: () => recognise(file)});
  }
}

function announce(verdict, doubtful = false, rows = null) {
  Object.assign($("verdict"), {textContent: verdict, className: doubtful ? "warning" : ""});
  if (rows) $("answer").style.setProperty("--rows", rows);
  showMenu();
}

function showDish({top, unsure, off_menu}) {
  const guess = ({name, probability}) => element("li", {}, element("span", {}, name),
    element("progress", {value: probability, ariaHidden: "true"}), element("span", {}, `${Math.round(100 * probability)}%`));
  const reveal = () => { $("guesses").replaceChildren(...top.slice(0, 3).map(guess)); $("reveal").hidden = true; };
  Object.assign($("reveal"), {hidden: false, onclick: reveal});
  if (!off_menu) reveal();
  announce(off_menu ? "Probably not on the menu" : unsure ? `Perhaps ${top[0].name}` : top[0].name, unsure || off_menu, 2);
}

function showTray({items, counts, unknown, unsure}) {
  turn.bill = new Map(Object.entries(counts));
  const marks = [...items.map(({name, box}) => [[...turn.bill.keys()].indexOf(name) + 1, box]), ...unknown.map(({box}) => ["?", box])];
  if (turn.canvas) $("picture").append(...marks.map(outline));
  showBill();
  const portions = ["No food", "1 portion"][items.length] ?? `${items.length} portions`;
  announce(unsure ? "Check this tray" : portions, unsure, turn.bill.size + Boolean(unknown.length) + SPARE_ROWS);
}

function outline([mark, [left, top, right, bottom]]) {
  const made = element("span", {className: mark === "?" ? "box unknown" : "box"}, element("b", {}, mark)), {width, height} = turn.canvas;
  made.style.inset = [top / height, 1 - right / width, 1 - bottom / height, left / width].map(share => `${100 * share}%`).join(" ");
  return made;
}

// A dish that falls to none keeps its line, so that the next tap meets the same button.
function showBill() {
  const line = ([name, count], place) => {
    const step = (sign, word, change) => element("button", {ariaLabel: `One ${word} ${name}`, onclick: () => addPortion(name, change)}, sign);
    const number = element("output", {}, count), label = element("span", {}, element("small", {}, `${place + 1}. `), name);
    return element("li", {className: count ? "" : "gone"}, label, ...health.corrections ? [step("−", "less", -1), number, step("+", "more", 1)] : [number]);
  };
  const strange = turn.answer.unknown.length, focused = document.activeElement.ariaLabel;
  const warning = element("li", {className: "warning"}, element("span", {}, "? Unknown food, not billed"), element("output", {}, strange));
  $("bill").replaceChildren(...strange ? [warning] : [], ...[...turn.bill].map(line));
  [...$("bill").querySelectorAll("button")].find(button => button.ariaLabel === focused)?.focus({preventScroll: true});
}

function addPortion(name, change = 1) {
  const isNew = !turn.bill.has(name);
  turn.bill.set(name, Math.max(0, (turn.bill.get(name) ?? 0) + change));
  showBill();
  if (isNew) $("answer").scrollTop = $("answer").scrollHeight;
  tell(`${turn.bill.get(name)} × ${name}. Not saved yet.`);
}

// The menu

const plain = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_-]+/g, " ").trim();

// The fewest wrong letters with which `typed` occurs somewhere in `name`.
function slips(typed, name) {
  let costs = Array(name.length + 1).fill(0);
  for (const [place, letter] of typed.split("").entries()) {
    const next = [place + 1];
    for (let at = 0; at < name.length; at++) next.push(Math.min(next[at] + 1, costs[at + 1] + 1, costs[at] + (name[at] !== letter)));
    costs = next;
  }
  return Math.min(...costs);
}

// Those that hold the text, or else those that nearly do.
function matching(text) {
  const wrong = menu.map(name => slips(plain(text), plain(name))), least = Math.min(...wrong, Math.floor(text.length / 2), 2);
  return menu.filter((name, place) => wrong[place] === least);
}

const onMenu = text => menu.find(name => name === text) ?? menu.find(name => plain(name) === plain(text));

function showMenu() {
  const open = Boolean(health.corrections && turn.answer), typed = $("dish").value.trim();
  $("heading").textContent = !open ? "On the menu" : turn.bill ? "Wrong? Mend the bill, and save" : "Wrong? Tap the right dish";
  [$("correct").hidden, $("save").hidden, $("stranger").hidden] = [!open, !turn.bill, Boolean(turn.bill)];
  const button = (text, onclick) => element("li", {}, element("button", {disabled: !open, onclick}, text));
  $("menu").replaceChildren(
    ...matching(typed).map(name => button(name, () => choose(name))),
    ...typed && !onMenu(typed) ? [button(`New dish: ${typed}`, chooseTyped)] : []);
}

// The search stays as it is, since clearing it would put another dish under the finger.
function choose(name) {
  turn.searched = $("dish").value;
  turn.bill ? addPortion(name) : save(turn, [name]);
}

// Returns whether it was taken.
function chooseTyped() {
  const typed = $("dish").value.trim(), known = onMenu(typed) ?? (turn.bill?.has(typed) && typed), near = matching(typed).slice(0, 3);
  const hint = near.length ? ` The menu has ${near.join(", ")}.` : "";
  if (!typed || !(known || confirm(`"${typed}" is not on the menu.${hint} Is it a new dish?`))) return false;
  choose(known || typed);
  return true;
}

// Corrections

function saveTray() {
  const typed = $("dish").value.trim(), pending = typed && $("dish").value !== turn.searched && !turn.bill.get(onMenu(typed));
  if (pending && !chooseTyped()) return;
  const names = [...turn.bill].flatMap(([name, count]) => Array(count).fill(name));
  if (names.length || confirm("The bill has no dish. Is this tray empty?")) save(turn, names.length ? names : [OFF_MENU]);
}

function inWords(names) {
  const count = name => names.filter(each => each === name).length;
  return [...new Set(names)].map(name => name === OFF_MENU ? "no dish of ours" : count(name) > 1 ? `${count(name)} × ${name}` : name).join(", ");
}

function outlook({dishes, removed}) {
  if (removed) return `${removed.join(", ")} was taken off the menu, and stays off until it is added again.`;
  const isNew = dishes.some(name => name !== OFF_MENU && !menu.includes(name));
  return isNew ? "The model learns a new dish next time, unless it seems mistyped." : "It counts once the model has learned again.";
}

// One photo's saves take turns. The same one again stores nothing, and another replaces the one before.
function save(own, names) {
  own.saving = Promise.resolve(own.saving).then(async () => {
    try {
      if (own.saved?.asked !== inWords(names)) {
        const before = own.saved, stored = await ask("POST", "corrections", ["photo", own.photo], ...names.map(name => ["dish", name]));
        own.saved = {...stored, asked: inWords(names)};
        if (before) await ask("DELETE", `corrections/${before.id}`).catch(() => null);
      }
      const {saved} = own;
      if (own === turn) tell(`Saved as ${inWords(saved.dishes)}. ${outlook(saved)}`, {undo: () => withdraw(saved).then(showRecent)});
      showRecent();
    } catch (error) {
      const retry = () => { tell(""); save(own, names); };
      tell(`${own === turn ? "Not saved" : "The photo before was not saved"}. ${error.message}`, {retry});
    }
  });
}

// Returns whether it was taken back.
async function withdraw({id, dishes}) {
  tell("");
  try {
    await ask("DELETE", `corrections/${id}`);
    if (turn.saved?.id === id) turn.saved = null;
    tell(`Taken back: ${inWords(dishes)}.`);
    return true;
  } catch (error) {
    tell(`Not taken back. ${error.message}`, {retry: () => withdraw({id, dishes}).then(showRecent)});
    return false;
  }
}

async function showRecent() {
  const latest = health.corrections ? await ask("GET", `corrections?limit=${RECENT}`).catch(() => null) : [];
  if (!latest) return;
  $("history").hidden = !latest.length;
  $("recent").replaceChildren(...latest.map(correction => {
    const when = new Date(correction.time).toLocaleString([], {dateStyle: "short", timeStyle: "short"});
    const button = element("button", {}, "Withdraw");
    const line = element("li", {}, element("span", {}, inWords(correction.dishes)), element("time", {}, when), button);
    button.onclick = async () => {
      button.disabled = true;
      button.disabled = line.classList.toggle("gone", await withdraw(correction));
    };
    return line;
  }));
}

$("photo").onchange = ({target}) => { recognise(target.files[0]); target.value = ""; };
$("dish").oninput = showMenu;
$("correct").onsubmit = event => { event.preventDefault(); chooseTyped(); };
$("save").onclick = saveTray;
$("stranger").onclick = () => save(turn, [OFF_MENU]);
$("unlock").onsubmit = event => {
  event.preventDefault();
  [localStorage.apiKey, health] = [$("key").value.trim(), {}];
  refreshMenu().then(() => $("retry").click());
};
ondragover = event => { event.preventDefault(); $("drop").className = "over"; };
ondragleave = () => { $("drop").className = ""; };
ondrop = event => { event.preventDefault(); $("drop").className = ""; recognise(event.dataTransfer.files[0]); };
setInterval(() => document.hidden || !$("unlock").hidden || refreshMenu(), LOOK_EVERY);
refreshMenu();
