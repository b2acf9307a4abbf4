"""The sizes of ResNet-50's gradients."""


def gradient_counts() -> list[int]:
    """160 tensors in the order of a backward pass: every parameter but the classifier's bias."""

    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]  # With its batch norm.

    counts, inputs = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            counts += convolution(inputs, width, 1)
            counts += convolution(width, width, 3)
            counts += convolution(width, 4 * width, 1)
            if block == 0:
                counts += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [inputs * 1000, *reversed(counts)]
