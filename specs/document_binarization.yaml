# Separates ink from paper in a scan of any size. examples/documents trains the shipped weights.
# Fixed features measure the paper and the ink, nearby and over the whole page. The learned ones then go up and down
# the pyramid in four passes, state1 to state4, each with weights of its own.
napc: 1
name: document_binarization
size: {height: 192, width: 192} # of a training patch
steps: 1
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
        projections: {light: image, paper: above.paper}
      - name: ink # the same, in units of the darkest ink nearby
        range: [-0.2, 1]
        combine: darkness / (0.4 * contrast + 0.03)
        projections: {darkness: darkness, contrast: above.contrast}
      - name: detail
        count: 6
        <<: &unit {transfer: relu, bias: learn}
        projections:
          input: {from: ink, window: 5}
          backward: {from: above.state4}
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
      - {name: darkness, projections: {shrink: {from: below.darkness, weights: mean}}}
      - {name: contrast, projections: {enlarge: letters.contrast}}
      - name: depth # darkness against the paper on all four sides: high within solid ink, low beyond the page's edge
        combine: max(1 - (light + 0.02) / (paper + 0.02), -0.25)
        projections: {light: light, paper: words.enclosing}
      - name: strength # darkness in units of the whole page's ink: low for what shows through, even far from any ink
        combine: min(darkness / (0.5 * contrast + 0.02), 4)
        projections: {darkness: darkness, contrast: "whole.contrast[1]"}
      - name: drive
        count: 12
        projections:
          input: {from: below.ink, window: 6}
          levels: {from: [light, darkness]}
          context: {from: strength}
      - {name: state1, count: 12, <<: *unit, projections: {drive: drive}}
      - name: state2
        count: 12
        <<: *unit
        projections: {drive: drive, lateral: {from: state1, window: 3}, backward: {from: above.state1}}
      - name: state3
        count: 12
        <<: *unit
        projections: {drive: drive, lateral: {from: state2, window: 3}, backward: {from: above.state2}}
      - name: state4
        count: 12
        <<: *unit
        projections:
          drive: drive
          lateral: {from: state3, window: 3}
          backward: {from: above.state3}
          context: {from: depth}

  - name: curves
    features:
      - {name: state1, count: 16, <<: *unit, projections: {forward: {from: below.state1, window: 4}}}
      - name: state2
        count: 16
        <<: *unit
        projections:
          forward: {from: below.state2, window: 4}
          lateral: {from: state1, window: 3}
          backward: {from: above.state1}
      - name: state3
        count: 16
        <<: *unit
        projections:
          forward: {from: below.state3, window: 4}
          lateral: {from: state2, window: 3}
          backward: {from: above.state2}
          context: {from: above.context}

  - name: letters
    features:
      - name: lightest
        projections: {pool: {from: strokes.light, window: 4, pool: max}}
      - name: lightest_nearby # the wide window keeps a thick stroke from passing for dark paper
        combine: max(near, 0.4 * far)
        projections:
          near: {from: lightest, window: 3, pool: max}
          far: {from: lightest, window: 13, pool: max}
      - {name: paper, projections: {smooth: {from: lightest_nearby, weights: binomial(3)}}}
      - {name: darkest, projections: {pool: {from: strokes.darkness, window: 4, pool: max}}}
      - {name: darkest_nearby, transfer: relu, projections: {pool: {from: darkest, window: 11, pool: max}}}
      - {name: contrast, projections: {smooth: {from: darkest_nearby, weights: binomial(7)}}}
      - name: local_levels # as logarithms, so that weights can form their ratios
        count: 4
        transfer: &logarithm 0.5 + 0.6 * log(relu(x) + 0.02)
        projections: {levels: [lightest, paper, darkest, contrast]}
      - name: state1
        count: 16
        <<: *unit
        projections:
          forward: {from: below.state1, window: 4}
          levels: {from: local_levels}
          context: {from: above.page_levels, shared: true}
      - name: state2
        count: 16
        <<: *unit
        projections:
          forward: {from: below.state2, window: 4}
          lateral: {from: state1, window: 3}
          backward: {from: above.state1}
      - name: context
        count: 16
        <<: *unit
        projections:
          lateral: {from: state2, window: 3}
          levels: {from: local_levels}
          backward: {from: above.context}

  - name: words
    features:
      - {name: lightest, border: zero, projections: {pool: {from: below.lightest, pool: max}}}
      - name: across # the paper's light to both sides, within 416 pixels
        combine: min(before, after)
        projections:
          before: {from: lightest, pool: max, window: [1, 26], offset: [0, -26]}
          after: {from: lightest, pool: max, window: [1, 26], offset: [0, 1]}
      - name: along # the same, above and below
        combine: min(before, after)
        projections:
          before: {from: lightest, pool: max, window: [26, 1], offset: [-26, 0]}
          after: {from: lightest, pool: max, window: [26, 1], offset: [1, 0]}
      - {name: enclosing, combine: "min(across, along)", projections: {across: across, along: along}}
      - name: darkest # of what lies on the paper, which leaves out its edges
        combine: relu(min(darkness, depth))
        projections:
          darkness: {from: below.darkest, pool: max}
          depth: {from: strokes.depth, pool: max}
      - {name: square, transfer: square, projections: {darkest: darkest}}
      - {name: eighth_power, transfer: square(square(x)), projections: {square: square}}
      - {name: weights, count: 2, projections: {powers: [square, eighth_power]}}
      - {name: weighted, count: 2, combine: weights * darkest, projections: {weights: weights, darkest: darkest}}
      - {name: page_levels, count: 2, transfer: *logarithm, projections: {levels: whole.contrast}}
      - {name: darkest_near, projections: {pool: {from: below.darkest, window: 32, pool: max}}}
      - {name: darkest_far, projections: {pool: {from: darkest_near, window: 17, pool: max}}}
      - name: wide_levels
        count: 3
        transfer: *logarithm
        projections: {levels: [across, along, darkest_far]}
      - {name: state1, count: 16, <<: *unit, projections: {forward: {from: below.state1, window: 4}}}
      - name: state2
        count: 24
        <<: *unit
        projections: {forward: {from: below.state2}, lateral: {from: state1, window: [3, 5]}}
      - name: context
        count: 24
        <<: *unit
        projections:
          lateral: {from: state2, window: [3, 5]}
          levels: {from: [wide_levels, page_levels]}

  - name: whole
    scale: global
    features:
      - name: contrast # the mean darkness, weighted by two powers of itself: of most marks, and of the darkest
        count: 2
        combine: weighted / (weights + 1e-15)
        projections:
          weighted: {from: words.weighted, weights: mean, channelwise: true}
          weights: {from: words.weights, weights: mean, channelwise: true}

order:
  # The paper's light, and the ink's contrast nearby.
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
  - letters.local_levels
  # What the paper encloses.
  - words.lightest
  - words.across
  - words.along
  - words.enclosing
  - strokes.depth
  # The ink's contrast in the region, and on the whole page.
  - words.darkest
  - words.darkest_near
  - words.darkest_far
  - words.square
  - words.eighth_power
  - words.weights
  - words.weighted
  - whole.contrast
  - words.page_levels
  - words.wide_levels
  - strokes.strength
  # Two passes up the pyramid.
  - strokes.drive
  - strokes.state1
  - curves.state1
  - letters.state1
  - words.state1
  - strokes.state2
  - curves.state2
  - letters.state2
  - words.state2
  # Two more, which bring the context down.
  - words.context
  - letters.context
  - strokes.state3
  - curves.state3
  - strokes.state4
  - pixels.detail
  - pixels.page

outputs:
  page: pixels.page

train:
  rate: 0.002
  batch: 8

# Weights of document_binarization_recurrent give the same pages here: each pass then does one of its steps.
migrate:
  pixels.detail.bias: [pixels.detail.bias]
  pixels.detail.input.weights: [pixels.detail.input.weights]
  pixels.detail.backward.weights: [pixels.detail.backward.weights]
  pixels.page.bias: [pixels.page.bias]
  pixels.page.lateral.weights: [pixels.page.lateral.weights]
  strokes.state.input.weights: [strokes.drive.input.weights]
  strokes.state.levels.weights: [strokes.drive.levels.weights]
  strokes.state.bias: [strokes.state*.bias]
  strokes.state.lateral.weights: [strokes.state*.lateral.weights]
  strokes.state.backward.weights: [strokes.state*.backward.weights]
  curves.state.bias: [curves.state*.bias]
  curves.state.forward.weights: [curves.state*.forward.weights]
  curves.state.lateral.weights: [curves.state*.lateral.weights]
  curves.state.backward.weights: [curves.state*.backward.weights]
  letters.state.bias: [letters.state*.bias]
  letters.state.forward.weights: [letters.state*.forward.weights]
  letters.state.lateral.weights: [letters.state*.lateral.weights]
  letters.state.backward.weights: [letters.state*.backward.weights]
  words.state.bias: [words.state1.bias]
  words.state.forward.weights: [words.state1.forward.weights]
  words.state.lateral.weights: [] # within four steps, they never reach the page
