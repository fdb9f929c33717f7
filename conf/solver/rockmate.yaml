# Integer programs for each distinct block, then rotor's dynamic program over them. Takes a peak.
name: rockmate
peaks: 10 # for how many limits on its peak each block is solved
saves: 10 # for how many limits on the bytes that a block saves for backward
