"""AWQ, by AutoAWQ."""

from pathlib import Path
from unittest import mock

from layouts import Json

from quantizers import Tensors, calibration, take_layers

# AutoAWQ imports every family that it knows, and some use a decorator that torch has dropped.
with mock.patch("torch.jit.script", lambda function: function, create=True):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm


def write(base: Path, folder: Path, group_size: int) -> None:
    model = AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": group_size, "zero_point": True, "version": "GEMM"}
    # Its search runs in float16, which is slow on a CPU, and it inverts no Hessian.
    rows = calibration()[:1].tolist()
    model.quantize(quant_config=settings, calib_data=rows, max_calib_seq_len=len(rows[0]))
    model.save_quantized(str(folder))
    # AutoAWQ turns sampling on there, and the recorded generations do not sample.
    (folder / "generation_config.json").unlink()


def read(tensors: Tensors, settings: Json) -> Tensors:
    for name, saved in take_layers(tensors, "qweight"):
        packed = saved["qweight"], saved["qzeros"], saved["scales"].float()
        weight = dequantize_gemm(*packed, settings["bits"], settings["group_size"])
        tensors[f"{name}.weight"] = weight.T
    return tensors
