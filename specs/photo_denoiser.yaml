# Removes noise from colour photographs. It estimates the noise at a half and a quarter of their size, in one step.
napc: 1
size: {height: 256, width: 256}
steps: 1
layers:
  - name: full
    features:
      - {name: photo, input: true, count: 3, border: edge}
      - name: clean
        count: 3
        projections: {photo: photo, noise: {from: half.mixed, window: 3, weights: {learn: 0}, bias: learn}}
  - name: half
    features:
      - {name: fine, count: 32, bias: learn, transfer: relu, projections: {conv: {from: below.photo, window: 4}}}
      - {name: deep, count: 32, bias: learn, transfer: relu, projections: {conv: {from: fine, window: 3}}}
      - name: joined
        count: 32
        bias: learn
        transfer: relu
        projections: {conv: {from: deep, window: 3}, context: {from: above.deep}}
      - name: mixed
        count: 32
        bias: learn
        transfer: relu
        projections: {conv: {from: joined, window: 3}, fine: fine}
  - name: quarter
    features:
      - {name: fine, count: 32, bias: learn, transfer: relu, projections: {conv: {from: below.deep}}}
      - {name: deep, count: 32, bias: learn, transfer: relu, projections: {conv: {from: fine, window: 3}}}
order: [half.fine, half.deep, quarter, half.joined, half.mixed, full]
outputs: {clean: full.clean}
train: # napc train photo_denoiser --target FOLDER
  degrade: [{gaussian_noise: [0, 0.15]}, {clip: [0, 1]}]
  augment: [flip_left_right, turn]
  patch: 64
  batch: 8
  optimizer: muon
  rate: 0.01
  updates: 10000
