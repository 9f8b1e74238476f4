# The document_binarization of napc 0.1.0, for resuming its checkpoints and for running its weights with other steps.
napc: 1
name: document_binarization_recurrent
size: {height: 96, width: 96} # of a training patch
steps: 4
border: symmetric

constants:
  sharpness: 1000 # makes the page black and white, yet leaves a gradient. Train with 1, the probability of paper
  lean: 0.6 # towards ink, in log odds, as faint strokes are missed more often than stains are kept. Train with 0

layers:
  - name: pixels
    features:
      - {name: image, input: true}
      - name: darkness # the share of the paper's light that is missing
        range: [-0.2, 1]
        combine: 1 - (light + 0.02) / (paper + 0.02)
        projections:
          light: image
          paper: above.paper
      - name: ink # the same, in units of the darkest ink nearby
        range: [-0.2, 1]
        combine: darkness / (0.4 * contrast + 0.03)
        projections:
          darkness: darkness
          contrast: above.contrast
      - name: detail
        count: 6
        transfer: relu
        bias: learn
        projections:
          input: {from: ink, window: 5}
          backward: {from: above.state}
      - name: page
        transfer: (1 - 1 / sharpness) * (x > lean) + sigmoid(x - lean) / sharpness
        bias: {learn: 2}
        projections:
          lateral: {from: detail, window: 3}

  - name: strokes
    features:
      - {name: light, projections: {shrink: {from: below.image, weights: mean}}}
      - {name: blocky_paper, projections: {enlarge: letters.paper}}
      - {name: paper, projections: {smooth: {from: blocky_paper, weights: binomial(7)}}}
      - name: darkness
        projections: {shrink: {from: below.darkness, weights: mean}}
      - {name: contrast, projections: {enlarge: letters.contrast}}
      - name: state
        count: 12
        transfer: relu
        bias: learn
        projections:
          input: {from: below.ink, window: 6}
          levels: {from: [light, darkness]}
          lateral: {from: state, window: 3}
          backward: {from: above.state}

  - name: curves
    features:
      - name: state
        <<: &state {count: 16, transfer: relu, bias: learn}
        projections: &recurrent
          forward: {from: below.state, window: 4}
          lateral: {from: state, window: 3}
          backward: {from: above.state}

  - name: letters
    features:
      - name: lightest
        projections: {pool: {from: strokes.light, window: 4, pool: max, channelwise: true}}
      - name: lightest_nearby # the wide window keeps a thick stroke from passing for dark paper
        combine: max(near, 0.4 * far)
        projections:
          near: {from: lightest, window: 3, pool: max, channelwise: true}
          far: {from: lightest, window: 13, pool: max, channelwise: true}
      - {name: paper, projections: {smooth: {from: lightest_nearby, weights: binomial(3)}}}
      - name: darkest
        projections: {pool: {from: strokes.darkness, window: 4, pool: max, channelwise: true}}
      - name: darkest_nearby
        transfer: relu
        projections: {pool: {from: darkest, window: 11, pool: max, channelwise: true}}
      - {name: contrast, projections: {smooth: {from: darkest_nearby, weights: binomial(7)}}}
      - {name: state, <<: *state, projections: *recurrent}

  - name: words
    features:
      - name: state
        <<: *state
        projections:
          forward: {from: below.state, window: 4}
          lateral: {from: state, window: 3}

order:
  # The paper's brightness and the ink's contrast do not depend on the step, so they are computed once.
  - strokes.light
  - letters.lightest
  - letters.lightest_nearby
  - letters.paper
  - strokes.blocky_paper
  - strokes.paper
  - pixels.darkness
  - strokes.darkness
  - letters.darkest
  - letters.darkest_nearby
  - letters.contrast
  - strokes.contrast
  - pixels.ink
  # Each step goes up the pyramid, and brings context one layer further down.
  - strokes.state
  - curves.state
  - letters.state
  - words.state
  - pixels.detail
  - pixels.page

outputs:
  page: pixels.page

train:
  step_weights: [0, 0, 1, 4]
  rate: 0.005
  batch: 16
