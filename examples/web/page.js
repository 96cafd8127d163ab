// @ts-check
const EPOCHS = 12;

/** @type {(id: string) => HTMLElement} */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const paper = /** @type {HTMLCanvasElement} */ (element("paper"));
const pen = /** @type {CanvasRenderingContext2D} */ (paper.getContext("2d"));
// A dependency links `wasm-bindgen`, whose placeholders are imported and never called.
const imports = new Proxy({}, { get: () => new Proxy({}, { get: () => () => {} }) });
const { instance } = await WebAssembly.instantiateStreaming(fetch("sporecast_web.wasm"), imports);
const model = /** @type {Record<string, (...numbers: number[]) => number>} */ (instance.exports);

/** @type {[number, number][]} */
let points = [];

/**
 * Gives the model the drawing as the training digits are: centred, as tall as the image, in 8 x 8 pixels.
 * @returns {void}
 */
function classify() {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [x, y] = [xs, ys].map((all) => (Math.min(...all) + Math.max(...all)) / 2);
  const side = Math.max(...[xs, ys].map((all) => Math.max(...all) - Math.min(...all))) + pen.lineWidth;
  const { data, width } = pen.getImageData(x - side / 2, y - side / 2, side, side);
  const ink = new Float32Array(64);
  for (let at = 0; at < width * width; at++) {
    ink[Math.floor((8 * Math.floor(at / width)) / width) * 8 + Math.floor((8 * (at % width)) / width)] += data[4 * at + 3] / 255;
  }
  ink.forEach((sum, position) => model.set_pixel(position, (sum * 64) / (width * width)));
  element("digit").textContent = String(model.classify());
}

Object.assign(pen, { lineWidth: 36, lineCap: "round", lineJoin: "round" });
paper.onpointerdown = (event) => {
  paper.setPointerCapture(event.pointerId);
  pen.beginPath();
  pen.moveTo(event.offsetX, event.offsetY);
  points.push([event.offsetX, event.offsetY]);
};
paper.onpointermove = (event) => {
  if (!paper.hasPointerCapture(event.pointerId)) return;
  points.push([event.offsetX, event.offsetY]);
  pen.lineTo(event.offsetX, event.offsetY);
  pen.stroke();
};
paper.onpointerup = classify;
element("clear").onclick = () => {
  points = [];
  pen.clearRect(0, 0, paper.width, paper.height);
  element("digit").textContent = "?";
};

for (let epoch = 0; epoch < EPOCHS; epoch++) {
  const accuracy = (100 * model.train(epoch)).toFixed(1);
  element("status").textContent = `${epoch + 1 < EPOCHS ? "Training" : "Trained"}: ${accuracy}% of the test digits are right`;
  await new Promise((resolve) => setTimeout(resolve));
}
