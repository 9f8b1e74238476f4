# Doubles the sides of colour photographs, in one step. It learns the detail that bilinear interpolation lacks.
napc: 1
size: {height: 256, width: 256}
steps: 1
layers:
  - name: large
    features:
      - name: photo
        count: 3
        projections:
          smooth: {from: small.photo, weights: bilinear}
          detail: {from: small.third, window: 3, weights: {learn: 0}}
  - name: small
    features:
      - {name: photo, input: true, count: 3, border: edge}
      - {name: first, count: 32, bias: learn, transfer: relu, projections: {conv: {from: photo, window: 3}}}
      - {name: second, count: 32, bias: learn, transfer: relu, projections: {conv: {from: first, window: 3}}}
      - {name: third, count: 32, bias: learn, transfer: relu, projections: {conv: {from: second, window: 3}, first: first}}
order: [small, large]
outputs: {large: large.photo}
train: # napc train photo_upscaler --target FOLDER
  degrade: [{shrink: 2}]
  augment: [flip_left_right, turn]
  patch: 64
  batch: 8
  optimizer: muon
  rate: 0.01
  updates: 10000
