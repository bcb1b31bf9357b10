"""CPU kernels that hold 16 examples in each SIMD vector, one to a lane.

Whatever is done to one value of one image is then one instruction for sixteen images, however
narrow the layer. Kernels see a batch as a [groups, pixels, channels, 16] array. torch sees the
same memory as channels-last images with 16 times the channels, so its own pooling and
activations work on it as it is. A signal is an image with one axis.
"""
