# Written by napc explain. Checksum b403132e.
# The compiler's choices for automaton, run 2, on this processor, with 1 thread and 16 lanes.
napc: 2                # the version of this format
cpu:
  plan: columns        # a vector's lanes hold columns
  features:
    grid.seen: {winograd: true}
  calls:
    - when: {gradient: false, batch: [2, 3], height: [5, 9], width: [6, 12], steps: [3, 4], threads: 1, lanes: 16}  # the calls that this item is for
      plan: columns    # a vector's lanes hold columns
      threads: 1       # that share a group of examples
      compact: true    # masked updates work on lists of the active cells
      unshuffle: true  # wide backward projections run on their source's grid
      features:
        grid.state:
          forward: {registers: [4, 6, 1]}
        coarse.summary:
          forward: {registers: [4, 3, 1]}
      operations:
        grid.seen sum part: {registers: [4, 1, 3], winograd: true}
        grid.seen sum part 2: {registers: [4, 1, 3], winograd: true}
        grid.seen sum: {registers: [1, 6, 1], winograd: true}
        grid.seen mean.columns: {registers: [4, 1, 1]}
        grid.seen mean.channels: {registers: [4, 1, 1]}
        grid.seen mean: {registers: [1, 1, 1], channels_per_vector: 16}
        grid.seen mean.cell: {registers: [1, 1, 1], channels_per_vector: 16}
        grid.seen variance.columns: {registers: [4, 1, 1]}
        grid.seen variance.channels: {registers: [4, 1, 1]}
        grid.seen variance: {registers: [1, 1, 1], channels_per_vector: 16}
        grid.seen variance.cell: {registers: [1, 1, 1], channels_per_vector: 16}
cuda:
  plan: tiled          # a launch for each wave of updates
