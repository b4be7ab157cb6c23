const $ = id => document.getElementById(id);
const LONGEST_SIDE = 1024, PATIENCE = 20000, LOOK_EVERY = 3000, RECENT = 10, SPARE_ROWS = 1, OFF_MENU = "off-menu";

// All that the page shows. Whatever changes it then calls `draw`.
const state = {
  health: {}, menu: [], notice: {},
  recent: [],  // The service's latest corrections. One that is `gone` keeps its line for a while.
  pictures: new Map(),
  // The photo on show, its `answer`, a tray's `bill`, and the correction that is `saved` for it.
  // A new photo gets a new object, so a late reply can only change one that is no longer shown.
  turn: {},
};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);  // Strings become text, never markup.
  return made;
}

function tell(text, actions = {}) {
  state.notice = {text, ...actions};
  draw();
}

// The service

async function send(method, path, ...fields) {
  const body = new FormData(), key = String.fromCharCode(...new TextEncoder().encode(localStorage.apiKey ?? ""));
  fields.forEach(field => body.append(...field));
  const limit = new AbortController(), timer = setTimeout(() => limit.abort(), PATIENCE);
  const headers = {"X-API-Key": key, "X-Forwarded-Host": location.host};
  const options = {method, body: fields.length ? body : null, headers, signal: limit.signal, cache: "no-store"};
  const response = await fetch(path, options).catch(() => null), isPicture = response?.ok && path.endsWith("/photo");
  const answer = await response?.[isPicture ? "blob" : "json"]().catch(() => null), status = response?.status;
  clearTimeout(timer);
  if (response?.ok && answer) return answer;
  if (status === 401) $("unlock").hidden = false;
  throw Object.assign(new Error(
    limit.signal.aborted ? "The service took too long to answer."
    : !response ? "The service cannot be reached. Check the network."
    : status === 401 ? (key ? "That key is not the right one." : "")
    : status === 400 ? "That file is not a photo. Take or choose another."
    : status === 413 ? "That photo is too large. Take or choose another."
    : typeof answer?.error === "string" ? answer.error : `The service is not available (status ${status}).`), {status});
}

async function refresh() {
  try {
    const health = await send("GET", "healthz");
    if (health.menu !== state.health.menu) {
      Object.assign(state, {menu: (await send("GET", "menu")).map(dish => dish.name), health});
      $("unlock").hidden = true;
      if (!state.turn.file) state.notice = {};
      draw();
    }
    await refreshRecent(state.recent.length > 0);
  } catch (error) {
    if (!state.health.menu && !state.turn.file) tell(error.message);
  }
}

// With `inPlace`, no line comes or goes, so none moves under a finger.
async function refreshRecent(inPlace = false) {
  const {turn} = state, saved = turn.saved;
  const latest = state.health.corrections && await send("GET", `corrections?limit=${RECENT}`).catch(() => null);
  if (!latest) return;
  const isGone = ({id}) => !latest.some(each => each.id === id) && (latest.length < RECENT || id > latest.at(-1).id);
  state.recent = inPlace ? state.recent.map(each => ({...each, gone: isGone(each)})) : latest;
  if (saved && saved === turn.saved && !turn.saving && isGone(saved)) {
    turn.saved = null;
    if (turn === state.turn) state.notice = {text: `Taken back elsewhere: ${inWords(saved.dishes)}.`};
  }
  draw();
  latest.filter(({photo}) => !state.pictures.has(photo)).forEach(fetchPicture);
}

async function fetchPicture({id, photo}) {
  state.pictures.set(photo, "");
  const reader = new FileReader();
  reader.onload = () => { state.pictures.set(photo, reader.result); draw(); };
  await send("GET", `corrections/${id}/photo`).then(blob => reader.readAsDataURL(blob), () => state.pictures.delete(photo));
}

// A photo and its answer

// Upright, and no larger than a model can use. A format that this browser cannot read is sent as it is.
async function shrink(turn) {
  const bitmap = await createImageBitmap(turn.file).catch(() => null);
  if (!bitmap) return turn.file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map(side => Math.ceil(side * scale));
  turn.canvas = element("canvas", {id: "preview", width, height, role: "img", ariaLabel: "Your photo"});
  const pen = Object.assign(turn.canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  draw();
  return scale === 1 && turn.file.size < 1e6 ? turn.file : new Promise(done => turn.canvas.toBlob(done, "image/jpeg", 0.92));
}

async function recognise(file) {
  if (!file) return;
  const turn = state.turn = {file, saving: 0, after: Math.max(0, ...state.recent.map(each => each.id))};
  $("dish").value = "";
  tell("");
  try {
    turn.photo = await shrink(turn);
    turn.answer = await send("POST", "predict", ["photo", turn.photo]);
    if (turn.answer.items) turn.bill = new Map(Object.entries(turn.answer.counts));
    draw();
    refresh();
  } catch (error) {
    turn.failed = true;
    const isTheFile = [400, 413].includes(error.status);
    if (turn === state.turn) tell(error.message, {failed: true, retry: isTheFile ? null : () => recognise(file)});
  }
}

const portions = bill => [...bill].flatMap(([name, count]) => Array(count).fill(name));

function addPortion(name, change = 1) {
  const {turn} = state;
  turn.bill.set(name, Math.max(0, (turn.bill.get(name) ?? 0) + change));
  turn.mended = true;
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

// A dish that was just given in a correction is offered before the model has learned it.
function offered() {
  const given = state.recent.flatMap(({gone, dishes}) => gone ? [] : dishes.filter(name => name !== OFF_MENU));
  return [...new Set([...state.menu, ...given])];
}

// Those that hold every typed word, in any order, or else those that do with at most `most` slips.
function matching(text, most = 2) {
  const names = offered(), words = plain(text).split(" ");
  const wrong = names.map(name => words.reduce((sum, word) => sum + slips(word, plain(name)), 0));
  const least = Math.min(...wrong, Math.floor(text.length / 2), most);
  return names.filter((name, place) => wrong[place] === least);
}

const named = (text, names) => names.find(name => name === text) ?? names.find(name => plain(name) === plain(text));

// The search stays as it is, since clearing it would put another dish under the finger.
function choose(name) {
  state.turn.searched = $("dish").value;
  state.turn.bill ? addPortion(name) : save(state.turn, [name]);
}

function typedDish() {
  const typed = $("dish").value.trim(), matches = matching(typed, 0);
  return named(typed, [...offered(), ...state.turn.bill?.keys() ?? []]) ?? (matches.length === 1 ? matches[0] : null);
}

// Returns whether it was taken.
function chooseTyped(known = typedDish()) {
  const typed = $("dish").value.trim(), near = matching(typed).slice(0, 3);
  const hint = near.length ? ` The menu has ${near.join(", ")}.` : "";
  if (!typed || !(known || confirm(`"${typed}" is not on the menu.${hint} Is it a new dish?`))) return false;
  choose(known || typed);
  return true;
}

// Corrections

function saveTray() {
  const {turn} = state, isPending = $("dish").value.trim() && $("dish").value !== turn.searched && !turn.bill.has(typedDish());
  if (isPending && !chooseTyped()) return;
  const names = portions(turn.bill);
  if (names.length || confirm("The bill has no dish. Is this tray empty?")) save(turn, names.length ? names : [OFF_MENU]);
}

function inWords(names) {
  const count = name => names.filter(each => each === name).length;
  return [...new Set(names)].map(name => name === OFF_MENU ? "no dish of ours" : count(name) > 1 ? `${count(name)} × ${name}` : name).join(", ");
}

function outlook({dishes, removed}) {
  if (removed) return `${removed.join(", ")} was taken off the menu, and stays off until it is added again.`;
  const isNew = dishes.some(name => name !== OFF_MENU && !state.menu.includes(name));
  return isNew ? "The model learns a new dish next time, unless it seems mistyped." : "It counts once the model has learned again.";
}

// One photo's saves take turns. The service stores the same one only once, and another replaces those before it.
function save(turn, names) {
  turn.saving += 1;
  if (turn === state.turn) tell("Saving…");
  turn.queue = Promise.resolve(turn.queue).then(async () => {
    try {
      const saved = turn.saved = await send("POST", "corrections", ["photo", turn.photo], ...names.map(name => ["dish", name]));
      await takeBackOthers(turn).catch(() => null);  // The latest word counts anyway, and Undo tries again.
      if (turn === state.turn && turn.saving === 1) tell(`Saved as ${inWords(saved.dishes)}. ${outlook(saved)}`, {undo: () => withdraw(saved)});
    } catch (error) {
      const lost = turn === state.turn ? "Not saved" : "The photo before was not saved";
      tell(`${lost}. ${error.message}`, {failed: true, retry: () => { tell(""); save(turn, names); }});
    }
    turn.saving -= 1;
    refreshRecent();
  });
}

// The service knows which saves of this turn it holds, even where their replies were lost.
async function takeBackOthers({saved, after}) {
  const others = (await send("GET", "corrections")).filter(({id, photo}) => photo === saved.photo && id !== saved.id && id > after);
  for (const {id} of others) await send("DELETE", `corrections/${id}`);
}

async function withdraw(correction) {
  const {turn} = state, isOnShow = turn.saved?.id === correction.id, mark = gone => {
    state.recent = state.recent.map(each => each.id === correction.id ? {...each, gone} : each);
  };
  mark(true);
  tell("Taking it back…");
  try {
    if (isOnShow) await takeBackOthers(turn);
    await send("DELETE", `corrections/${correction.id}`).catch(error => { if (error.status !== 404) throw error; });
    if (isOnShow) Object.assign(turn, {saved: null, mended: false, bill: turn.bill && new Map(Object.entries(turn.answer.counts))});
    tell(`Taken back: ${inWords(correction.dishes)}.`);
    refreshRecent(true);
  } catch (error) {
    mark(false);
    tell(`Not taken back: ${inWords(correction.dishes)} stays. ${error.message}`, {failed: true, retry: () => withdraw(correction)});
  }
}

// Drawing

// A part is built again only if what it shows has changed, so a button is never replaced under a finger.
function fill(id, shown, build) {
  const key = JSON.stringify(shown), focused = document.activeElement.ariaLabel;
  if ($(id).shown === key) return;
  Object.assign($(id), {shown: key}).replaceChildren(...build());
  [...$(id).querySelectorAll("button")].find(button => focused && button.ariaLabel === focused)?.focus({preventScroll: true});
}

function verdict({file, failed, answer, bill, mended, saved}) {
  if (!answer) return [!file ? "What is this dish?" : failed ? "No answer" : "Looking…", false];
  if (bill) {
    const count = portions(bill).length, isDoubtful = answer.unsure && !mended && !saved;
    return [isDoubtful ? "Check this tray" : ["No food", "1 portion"][count] ?? `${count} portions`, isDoubtful];
  }
  if (saved) return [saved.dishes[0] === OFF_MENU ? "Not ours" : saved.dishes[0], false];
  const {name} = answer.top[0];
  return [answer.off_menu ? "Probably not on the menu" : answer.unsure ? `Perhaps ${name}` : name, answer.unsure || answer.off_menu];
}

function draw() {
  const {turn, notice} = state, [text, isDoubtful] = verdict(turn);
  Object.assign($("verdict"), {textContent: text, className: isDoubtful ? "warning" : ""});
  Object.assign($("notice"), {textContent: notice.text ?? "", className: notice.failed ? "warning" : ""});
  Object.assign($("retry"), {hidden: !notice.retry, onclick: notice.retry});
  Object.assign($("undo"), {hidden: !notice.undo, onclick: notice.undo});
  drawAnswer(turn);
  drawMenu(turn);
  drawRecent();
}

function drawAnswer({answer, bill, canvas, revealed}) {
  const guesses = !answer || bill || (answer.off_menu && !revealed) ? [] : answer.top.slice(0, 3), strange = answer?.unknown ?? [];
  $("reveal").hidden = !answer || Boolean(bill) || guesses.length > 0;
  fill("guesses", guesses, () => guesses.map(({name, probability}) => element("li", {}, element("span", {}, name),
    element("progress", {value: probability, ariaHidden: "true"}), element("span", {}, `${Math.round(100 * probability)}%`))));
  const warning = () => element("li", {className: "warning"}, element("span", {}, "? Unknown food, not billed"), element("output", {}, strange.length));
  fill("bill", [strange, [...bill ?? []]], () => [...strange.slice(0, 1).map(warning), ...[...bill ?? []].map(billLine)]);
  const marks = bill && canvas ? [...answer.items.map(({name, box}) => [[...bill.keys()].indexOf(name) + 1, box]), ...strange.map(({box}) => ["?", box])] : [];
  $("picture").replaceChildren(...canvas ? [canvas] : [], ...marks.map(mark => outline(mark, canvas)));
  if (!answer) return;
  // Lines past the spare ones take their room from the photo, so the bill stays in view and the menu where it is.
  const found = bill ? Object.keys(answer.counts).length + SPARE_ROWS : 2;
  document.body.style.setProperty("--rows", found + Boolean(strange.length));
  document.body.style.setProperty("--more-rows", Math.max(0, (bill?.size ?? 0) - found));
}

function outline([mark, [left, top, right, bottom]], {width, height}) {
  const made = element("span", {className: mark === "?" ? "box unknown" : "box"}, element("b", {}, mark));
  made.style.inset = [top / height, 1 - right / width, 1 - bottom / height, left / width].map(share => `${100 * share}%`).join(" ");
  return made;
}

// A dish that falls to none keeps its line, so that the next tap meets the same button.
function billLine([name, count], place) {
  const step = (sign, word, change) => element("button", {ariaLabel: `One ${word} ${name}`, onclick: () => addPortion(name, change)}, sign);
  const number = element("output", {}, count), label = element("span", {}, element("small", {}, `${place + 1}. `), name);
  return element("li", {className: count ? "" : "gone"}, label, ...state.health.corrections ? [step("−", "less", -1), number, step("+", "more", 1)] : [number]);
}

function drawMenu({answer, bill}) {
  const open = Boolean(state.health.corrections && answer), typed = $("dish").value.trim(), names = matching(typed);
  $("heading").textContent = !open ? "On the menu" : bill ? "Wrong? Mend the bill, and save" : "Wrong? Tap the right dish";
  [$("correct").hidden, $("save").hidden, $("stranger").hidden] = [!open, !bill, Boolean(bill)];
  const button = (text, onclick) => element("li", {}, element("button", {disabled: !open, onclick}, text));
  const isNew = typed && !named(typed, offered());
  fill("menu", [open, names, isNew && typed], () => [
    ...names.map(name => button(name, () => choose(name))), ...isNew ? [button(`New dish: ${typed}`, () => chooseTyped(null))] : []]);
}

function drawRecent() {
  const {recent, pictures} = state;
  $("history").hidden = !recent.length;
  fill("recent", recent.map(({id, gone, photo}) => [id, Boolean(gone), Boolean(pictures.get(photo))]), () => recent.map(correction => {
    const when = new Date(correction.time).toLocaleString([], {dateStyle: "short", timeStyle: "short"}), src = pictures.get(correction.photo);
    return element("li", {className: correction.gone ? "gone" : ""},
      src ? element("img", {src, alt: ""}) : element("i", {}),
      element("div", {}, element("span", {}, inWords(correction.dishes)), element("time", {}, when)),
      element("button", {disabled: Boolean(correction.gone), onclick: () => withdraw(correction)}, "Withdraw"));
  }));
}

$("photo").onchange = ({target}) => { recognise(target.files[0]); target.value = ""; };
$("dish").oninput = draw;
$("reveal").onclick = () => { state.turn.revealed = true; draw(); };
$("correct").onsubmit = event => { event.preventDefault(); chooseTyped(); };
$("save").onclick = saveTray;
$("stranger").onclick = () => save(state.turn, [OFF_MENU]);
$("unlock").onsubmit = event => {
  event.preventDefault();
  [localStorage.apiKey, state.health] = [$("key").value.trim(), {}];
  refresh().then(() => $("retry").click());
};
ondragover = event => { event.preventDefault(); $("drop").className = "over"; };
ondragleave = () => { $("drop").className = ""; };
ondrop = event => { event.preventDefault(); $("drop").className = ""; recognise(event.dataTransfer.files[0]); };
setInterval(() => document.hidden || !$("unlock").hidden || refresh(), LOOK_EVERY);
refresh();
