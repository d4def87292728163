// Keeps the GPUs tab current and sends its buttons' commands. Flower's process renders and escapes the markup.
(function () {
  "use strict";

  const page = document.getElementById("gpu-page");
  const notice = document.getElementById("gpu-notice");
  const PATIENCE = 10000;
  const POINTER_RESTS = 5000; // after this long, a pointer that has not moved holds nothing
  const view = new URLSearchParams(); // the lists that are open, and the chart's period
  const regions = new Map(); // when each element with `data-live` is due, and its latest request
  let pointer = {};

  // What the reader holds

  function isSelected(node) {
    const selection = getSelection();
    return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
  }

  const isInUse = (node) => isSelected(node) || node.contains(document.activeElement);
  const pointed = () => (Date.now() - pointer.at < POINTER_RESTS ? pointer.target : null);
  const isHeld = (node) => isInUse(node) || node.contains(pointed());

  // Updating in place

  // A node is paired by its `data-key`, or else by its kind. Text goes with the element before it.
  function byKey(parent) {
    const nodes = new Map();
    let key = "";
    for (const node of parent.childNodes) {
      key = node.dataset ? `${node.nodeName} ${node.dataset.key ?? node.classList[0]}` : `${key} text`;
      while (nodes.has(key)) key += "+";
      nodes.set(key, node);
    }
    return nodes;
  }

  function update(old, fresh) {
    if (!old.dataset) {
      if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data;
    } else if (!regions.has(old) && !old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of fresh.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      updateChildren(old, fresh);
    }
  }

  // Moving a node would end its selection or focus. So in a list, the rows down to the one that is held
  // stay where they are, and those that have gone are only struck out.
  function updateChildren(old, fresh) {
    const had = byKey(old);
    const wanted = byKey(fresh);
    let stays = "rows" in old.dataset ? [...old.children].findLast(isHeld) : null;
    let next = stays ? stays.nextSibling : old.firstChild;
    for (const [key, node] of had) {
      const isKept = stays || (node.dataset?.key && isInUse(node));
      if (wanted.has(key)) update(node, wanted.get(key));
      else if (isKept) markGone(node);
      else {
        if (node === next) next = node.nextSibling;
        node.remove();
      }
      if (stays) wanted.delete(key);
      if (node === stays) stays = null;
    }
    for (const [key, fresh] of wanted) {
      const node = had.get(key) ?? fresh;
      if (had.has(key) && (node === next || isInUse(node))) next = node.nextSibling;
      else old.insertBefore(node, next);
    }
  }

  const markGone = (node) => node.classList?.add("gpu-gone");

  // Whatever comes or goes above it, what the reader looks at stays at its place in the window.
  function keepingPlace(change) {
    const top = (node) => node.getBoundingClientRect().top;
    const selected = getSelection().isCollapsed ? null : getSelection().anchorNode?.parentElement;
    const held = [selected, document.activeElement, pointed()].filter((node) => page.contains(node));
    const root = document.scrollingElement;
    const places = [...page.querySelectorAll(".gpu-list"), root].map((box) => {
      const origin = () => (box === root ? 0 : top(box));
      const marks = box.querySelectorAll(box === root ? ".gpu-heading, .gpu-device, .gpu-open [data-key]" : "[data-key]");
      const anchors = [...held.filter((node) => node !== box && box.contains(node)), ...(box.scrollTop ? marks : [])]
        .map((node) => ({ node, at: top(node) - origin() }))
        .filter(({ at }) => at >= 0 && at < box.clientHeight);
      const reach = box.scrollTop && (box === root || isHeld(box)) ? box.scrollTop + box.clientHeight : 0;
      return { box, origin, anchors, reach };
    });
    change();
    // Or a list or a page that has become shorter would scroll back.
    for (const { box, reach } of places) box.style.setProperty("--gpu-reach", `${reach}px`);
    for (const { box, origin, anchors } of places) {
      const anchor = anchors.find(({ node }) => node.isConnected);
      if (anchor) box.scrollBy({ top: top(anchor.node) - origin() - anchor.at, behavior: "instant" });
    }
  }

  // Talking to Flower

  async function call(path, options) {
    // From the origin, since fetch refuses the page's own address if that holds a password.
    const response = await fetch(location.origin + path, { redirect: "manual", ...options }).catch(() => {
      throw new Error("Flower is not answering");
    });
    if (response.type === "opaqueredirect" || response.status === 401) {
      throw new Error("Logged out. Reload the page.");
    }
    const text = await response.text();
    const type = response.headers.get("Content-Type") ?? "";
    if (response.ok || text.includes("data-live")) return text;
    throw new Error(type.startsWith("text/plain") ? text : `Flower answered ${response.status}`);
  }

  async function refresh(region) {
    const turn = { due: Infinity };
    regions.set(region, turn);
    const path = region.dataset.live;
    const answer = await call(path + (path.includes("?") ? "&" : "?") + view, {
      signal: AbortSignal.timeout(PATIENCE),
    }).catch((error) => error);
    if (regions.get(region) !== turn) return; // a later request has taken over
    turn.due = Date.now() + 1000 * region.dataset.every;
    region.classList.toggle("gpu-cut-off", answer instanceof Error);
    if (answer instanceof Error) {
      region.querySelector(".status-dot")?.setAttribute("class", "status-dot status-dot-error");
      region.querySelector("#gpu-status")?.replaceChildren(answer.message);
    } else {
      const fresh = document.createElement("template");
      fresh.innerHTML = answer;
      keepingPlace(() => updateChildren(region, fresh.content.getElementById(region.id) ?? fresh.content));
    }
    refreshThoseDue();
  }

  // Without auto-refresh, only until a region has current figures.
  function refreshThoseDue() {
    for (const region of document.hidden ? [] : page.querySelectorAll("[data-live]")) {
      const wanted = page.dataset.auto === "True" || region.querySelector("[data-updating]");
      if (!regions.has(region)) regions.set(region, { due: 0 });
      if (wanted && regions.get(region).due <= Date.now()) refresh(region);
    }
  }

  function tell(text, kind) {
    notice.className = `toast show text-bg-${kind} border-0`;
    notice.firstElementChild.textContent = text;
    clearTimeout(tell.timer);
    if (kind !== "secondary") tell.timer = setTimeout(() => notice.classList.remove("show"), 8000);
  }

  async function send(button) {
    const { post, ask } = button.dataset;
    if (button.isSending || button.closest(".gpu-gone") || (ask && !confirm(ask))) return;
    button.isSending = true;
    tell("Working…", "secondary");
    try {
      const options = { method: "POST", headers: { "X-XSRFToken": page.dataset.xsrf } };
      tell(JSON.parse(await call(post, options)).message, "success");
      // Let go of the row, so that it can leave.
      if (document.activeElement === button) button.closest("[tabindex]")?.focus({ preventScroll: true });
      pointer = {};
    } catch (error) {
      tell(error.message, "danger");
    }
    button.isSending = false;
  }

  page.addEventListener("click", async (event) => {
    const button = event.target.closest("[data-post], [data-open], [data-period]");
    if (!button) return;
    const region = button.closest("[data-live]");
    const { open, period } = button.dataset;
    if (period) view.set("period", period);
    else if (!open) await send(button);
    else if (view.has("open", open)) view.delete("open", open);
    else view.append("open", open);
    refresh(region);
  });

  page.addEventListener("pointermove", ({ target }) => (pointer = { target, at: Date.now() }));
  page.addEventListener("pointerleave", () => (pointer = {}));
  setInterval(refreshThoseDue, 250);
  refreshThoseDue();
})();
