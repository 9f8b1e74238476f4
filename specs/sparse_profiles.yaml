# Two layers of simple and complex cells, whose second profiles are learned by non-negative matrix factorisation
# (Bax, Heidemann and Ritter, "Using Non-negative Sparse Profiles in a Hierarchical Feature Extraction Network").
# The paper gives the equations and the four orientations, but no sizes or thresholds: those are chosen here.
napc: 1
name: sparse_profiles
size: {height: 64, width: 64}
steps: 1

constants:
  profiles: 32
  gamma1: 0.7 # competition strength
  theta1: 0.02 # activation threshold
  gamma2: 0.9
  theta2: 0.3

layers:
  - name: pixels
    features:
      - {name: image, input: true, border: edge} # zeros would draw an edge around the picture
      - name: simple
        count: 4
        transfer: winner_takes_most(x, gamma1, theta1)
        projections:
          gabor:
            from: image
            weights:
              - ["gabor(5, 0, 5, 1.5)"]
              - ["gabor(5, 45, 5, 1.5)"]
              - ["gabor(5, 90, 5, 1.5)"]
              - ["gabor(5, 135, 5, 1.5)"]

  - name: parts
    scale: 4
    features:
      - name: complex
        count: 4
        projections:
          pool: {from: below.simple, channelwise: true, weights: "gaussian(8, 2)"}
      - name: simple
        count: profiles
        transfer: winner_takes_most(x, gamma2, theta2)
        projections:
          profiles: {from: complex, window: 5, sign: positive}

  - name: top
    features:
      - name: complex
        count: profiles
        projections:
          pool: {from: below.simple, channelwise: true, weights: "gaussian(8, 2)"}

outputs:
  code: top.complex

train:
  rule: nmf
  batch: 256
  updates: 4
