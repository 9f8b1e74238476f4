# A video denoiser: two convolutional GRUs, at a half and a quarter of the frame's size.
napc: 1
size: {height: 96, width: 96}
steps: 8
layers:
  - name: full
    features:
      - {name: frame, input: true, count: 3}
      - {name: clean, count: 3, projections: {frame: frame, out: {from: half.wide, window: 3, bias: learn}}}
  - name: half
    features:
      - {name: down, count: 16, bias: learn, normalize: {groups: 4}, parameters: {scale: {learn: 1}, shift: learn},
         transfer: silu(scale * x + shift), projections: {conv: {from: below.frame, window: 3}}}
      - {name: gates, count: 32, bias: learn, transfer: sigmoid, projections: {conv: {from: [down, state], window: 3}}}
      - {name: kept, count: 16, combine: reset * state, projections: {reset: "gates[0:16]", state: state}}
      - {name: state, count: 16, combine: &gru (1 - update) * state + update * tanh(new),
         projections: {update: "gates[16:32]", state: state, new: &new {from: [down, kept], window: 3, bias: learn}}}
      - {name: up, count: 32, projections: {state: {from: above.state, weights: bilinear}}}
      - {name: wide, count: 16, bias: learn, transfer: gelu, projections: {conv: {from: [state, up], window: 3, dilation: 2}}}
  - name: quarter
    features:
      - {name: down, count: 32, bias: learn, transfer: "leaky_relu(x, 0.1)", projections: {conv: {from: below.state, window: 3}}}
      - {name: gates, count: 64, bias: learn, transfer: sigmoid, projections: {conv: {from: [down, state], window: 3}}}
      - {name: kept, count: 32, combine: reset * state, projections: {reset: "gates[0:32]", state: state}}
      - {name: state, count: 32, combine: *gru, projections: {update: "gates[32:64]", state: state, new: *new}}
order: [half.down, half.gates, half.kept, half.state, quarter, half.up, half.wide, full]
outputs: {clean: full.clean}
train: # napc train video_gru --target CLIPS
  degrade: [{gaussian_noise: [0.02, 0.15]}, {clip: [0, 1]}]
  augment: [flip_left_right, turn]
  frames: 16
  steps: 8
  step_weights: constant
  patch: 32
  batch: 16
  optimizer: muon
  rate: 0.01
  updates: 4000
