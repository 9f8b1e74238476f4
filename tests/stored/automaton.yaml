# Uses the keys that 0.2.0 added to the language and to training.
napc: 1
size: {height: 6, width: 8}
steps: 3
precision: float32
layers:
  - name: grid
    features:
      - {name: seed, input: true, count: 4}
      - {name: dice, random: uniform}
      - {name: firing, transfer: x > 0.5, projections: {dice: dice}}
      - name: seen
        count: 4
        normalize: {groups: 2, over: cells, epsilon: 0.1}
        parameters: {scale: {learn: 1}}
        transfer: silu(scale * x) + 0.1 * gelu(x) + leaky_relu(sin(x), 0.1)
        projections:
          near: {from: state, window: 3}
          far: {from: state, weights: same(grid.seen.near), dilation: 2, border: edge}
          slope: {from: state, channelwise: true, weights: sobel(0)}
          context: {from: above.summary, weights: bilinear}
      - {name: change, count: 4, where: firing, bias: learn, projections: {act: {from: seen, groups: 2}}}
      - name: state
        count: 4
        initial: {from: seed}
        transfer: clip(x, -9, 9)
        projections: {old: state, change: change}
  - name: coarse
    features:
      - {name: summary, count: 4, transfer: elu, projections: {forward: {from: "below.state[2:]"}}}
outputs: {picture: "grid.state[:4]"}
migrate:
  grid.old.bias: [grid.*.bias]
train:
  centre: {seed: [0, 0.25, 0.5, 1]}
  premultiply: true
  margin: 1
  pool: {size: 6, restart: 1, damage: 1}
  batch: 3
  steps: [2, 3]
  step_weights: {1: 0.5, last: 1}
  augment: [flip_left_right]
  optimizer: muon
  unit_gradients: true
  schedule: constant
  warmup: 1
  rate_drops: [5]
