"""The "stack" method: a coarse transform, and a residual that brings every sample within an error bound.

`bitstream` decodes a payload: `levels` maps samples to integers, `transform` predicts those with a KLT and
the wavelet of `lifting`, and `passes` reads the residual with contexts from `neighbors`. `encoder` writes a
payload, using `analysis`, `step_search` and `fitting`. For `effort="fast"`, `fast` writes a payload with
the transform of `blocks`.
"""

from imgsvd.codec.wavelet.bitstream import decode_payload
from imgsvd.codec.wavelet.encoder import WaveletEncoder, WaveletPayload
from imgsvd.codec.wavelet.fast import FastEncoder

__all__ = ["FastEncoder", "WaveletEncoder", "WaveletPayload", "decode_payload"]
