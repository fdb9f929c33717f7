# Offloads the largest saved tensors first, as torchtitan does. Takes a peak and a link.
name: offloader
lookahead: 1 # layers by which a tensor is freed after its last use, and fetched before its next
