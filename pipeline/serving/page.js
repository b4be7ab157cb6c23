const $ = id => document.getElementById(id);
const LONGEST_SIDE = 1024, PATIENCE = 20000, LOOK_EVERY = 3000;
let turn = 0, health = {}, dishes = [];
let answered = null;  // The photo on show, and for a tray the set of its dishes.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);  // Strings become text, never markup.
  return made;
}

async function ask(path, ...fields) {
  const body = new FormData(), key = String.fromCharCode(...new TextEncoder().encode($("key").value));
  fields.forEach(field => body.append(...field));
  const limit = new AbortController(), timer = setTimeout(() => limit.abort(), PATIENCE);
  const options = {headers: {"X-API-Key": key}, signal: limit.signal, cache: "no-store"};
  const response = await fetch(path, fields.length ? {...options, method: "POST", body} : options).catch(() => null);
  const answer = await response?.json().catch(() => null);
  clearTimeout(timer);
  if (response?.ok && answer) return answer;
  if (response?.status === 401) $("unlock").hidden = false;
  throw new Error(
    limit.signal.aborted ? "The service took too long to answer."
    : !response ? "The service cannot be reached. Check the network."
    : response.status === 401 ? "Enter the API key."
    : typeof answer?.error === "string" ? answer.error : `The service is not available (status ${response.status}).`);
}

function tell(text, retry = null) {
  $("notice").textContent = text;
  Object.assign($("retry"), {hidden: !retry, onclick: retry});
}

function showMenu() {
  const open = Boolean(health.corrections && answered), tray = open && answered.tray;
  $("heading").textContent = tray ? "Wrong? Mark what is on the tray, and save" : open ? "Wrong? Tap the right dish" : "On the menu";
  $("correct").hidden = !open;
  $("menu").replaceChildren(...dishes.map(({name}) => {
    const toggle = ({target}) => { target.ariaPressed = !tray.delete(name) && Boolean(tray.add(name)); };
    const onclick = tray ? toggle : () => correct([name]);
    return element("li", {}, element("button", {disabled: !open, ariaPressed: tray ? tray.has(name) : null, onclick}, name));
  }));
}

async function refreshMenu() {
  try {
    const now = await ask("healthz");
    if (now.menu === health.menu) return;
    [dishes, health] = [await ask("menu"), now];
    $("unlock").hidden = true;
    showMenu();
  } catch (error) {
    if (!dishes.length && !turn) tell(error.message);
    return;
  }
  if (!turn) tell("");
}

// Upright, and no larger than a model can use. A format that this browser cannot read is sent as it is.
async function shrink(file) {
  const bitmap = await createImageBitmap(file).catch(() => null), canvas = $("preview");
  $("picture").hidden = !bitmap;
  if (!bitmap) return file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map(side => Math.ceil(side * scale));
  const pen = Object.assign(canvas.getContext("2d"), {fillStyle: "white", imageSmoothingQuality: "high"});
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return scale === 1 && file.size < 1e6 ? file : new Promise(done => canvas.toBlob(done, "image/jpeg", 0.92));
}

function row({name, probability}) {
  const bar = element("progress", {value: probability, ariaHidden: "true"});
  return element("li", {}, element("span", {}, name), bar, element("span", {}, `${Math.round(100 * probability)}%`));
}

function outline({name, box: [left, top, right, bottom]}) {
  const made = element("span", {}, name), {width, height} = $("preview");
  made.style.inset = [top / height, 1 - right / width, 1 - bottom / height, left / width].map(share => `${100 * share}%`).join(" ");
  return made;
}

function show(verdict, guesses = [], items = []) {
  $("verdict").textContent = verdict;
  $("guesses").replaceChildren(...guesses.map(row));
  $("boxes").replaceChildren(...items.map(outline));
  tell("");
  showMenu();
}

async function recognise(file) {
  if (!file) return;
  const mine = ++turn;
  answered = null;
  show("Looking…");
  try {
    const photo = await shrink(file), {top, unsure, off_menu, items} = await ask("predict", ["photo", photo]);
    if (mine !== turn) return;
    answered = {photo, tray: items && new Set(items.map(item => item.name))};
    if (items) show(items.length ? (unsure ? "Perhaps " : "") + [...answered.tray].join(", ") : "None of our dishes", items, items);
    else if (off_menu) show("Probably not on the menu");
    else show(unsure ? `Perhaps ${top[0].name}` : top[0].name, top);
    refreshMenu();
  } catch (error) {
    if (mine !== turn) return;
    show("No answer");
    tell(error.message, () => recognise(file));
  }
}

async function correct(names) {
  const mine = turn;
  try {
    const saved = await ask("corrections", ["photo", answered.photo], ...names.map(name => ["dish", name]));
    if (mine === turn) tell(`Saved as ${saved.dishes.join(", ")}. It counts once the model has learned again.`);
    $("dish").value = "";
  } catch (error) {
    tell(`Not saved. ${error.message}`, mine === turn ? () => correct(names) : null);
  }
}

$("photo").onchange = ({target}) => { recognise(target.files[0]); target.value = ""; };
$("unlock").onsubmit = event => { event.preventDefault(); health = {}; refreshMenu().then(() => $("retry").click()); };
$("stranger").onclick = () => correct(["off-menu"]);
$("correct").onsubmit = event => {
  event.preventDefault();
  const names = [...answered.tray || [], $("dish").value.trim()].filter(Boolean);
  if (names.length) correct(names);
};
ondragover = event => { event.preventDefault(); $("drop").className = "over"; };
ondragleave = () => { $("drop").className = ""; };
ondrop = event => { event.preventDefault(); $("drop").className = ""; recognise(event.dataTransfer.files[0]); };
setInterval(() => document.hidden || !$("unlock").hidden || refreshMenu(), LOOK_EVERY);
refreshMenu();
