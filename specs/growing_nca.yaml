# A neural cellular automaton that grows a picture from one living cell, whose channels 3 to 15 are 1.
# A. Mordvintsev, E. Randazzo, E. Niklasson and M. Levin, Growing Neural Cellular Automata, Distill (2020).
napc: 1
size: {height: 72, width: 72}
steps: 96
layers:
  - name: grid
    features:
      - {name: seed, input: true, count: 16}
      - {name: dice, random: uniform}
      - name: firing # half of the cells that can matter: those within two of a living one
        combine: (dice > 0.5) * (alpha > 0.1)
        projections: {dice: dice, alpha: {from: "state[3]", pool: max, window: 5}}
      - {name: across, count: 16, projections: {sobel: {from: state, channelwise: true, weights: sobel(0)}}}
      - {name: down, count: 16, projections: {sobel: {from: state, channelwise: true, weights: sobel(90)}}}
      - {name: hidden, count: 128, transfer: relu, bias: learn, projections: {see: {from: [state, across, down]}}}
      - {name: change, count: 16, where: firing, projections: {act: {from: hidden, weights: {learn: 0}}}}
      - {name: grown, count: 16, projections: {old: state, change: change}}
      - name: alive
        combine: (before > 0.1) * (after > 0.1)
        projections:
          before: {from: "state[3]", pool: max, window: 3}
          after: {from: "grown[3]", pool: max, window: 3}
      - {name: state, count: 16, initial: {from: seed}, combine: grown * alive, projections: {grown: grown, alive: alive}}
outputs: {picture: "grid.state[0:4]"}
train: # the paper's recipe, but for the optimizer, the batch (8, with 3 damaged), the canvas and step 4
  centre: {seed: [0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]}
  premultiply: true
  patch: 56 # the rest of the grid stays dead, so training leaves it out
  margin: 8
  pool: {size: 1024, restart: 1, damage: 2}
  batch: 6
  steps: [64, 95]
  step_weights: {"4": 0.1, last: 1} # a seed that dies gives no gradient, so step 4 keeps it well alive
  optimizer: muon
  unit_gradients: true
  clip: 0
  rate: 0.002
  warmup: 1
  updates: 8000
