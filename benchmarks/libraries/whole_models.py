"""Libraries that bring a whole model, and often their own way to train it."""

from functools import partial
from typing import Any

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.libraries.setups import QUIET, SETUPS, STEPS, Setup, fit


def waves() -> pd.DataFrame:
    """Four noisy seasonal series."""
    series, time = np.divmod(np.arange(4 * 48), 48)
    noise = np.random.default_rng(0).normal(scale=0.2, size=len(time))
    return pd.DataFrame({"unique_id": series.astype(str), "ds": time, "y": 3 + series + np.sin(time / 2) + noise})


def train_chemprop(name: str, callbacks: list[Any]) -> tuple[nn.Module, list[Any]]:
    import chemprop
    from chemprop import data

    molecules = ["CCO", "CC(=O)O", "c1ccccc1", "CCN(CC)CC", "Oc1ccccc1", "CC(C)=O", "C1CCOC1", "ClCCCl", "CC#N", "NCCO"]
    points = [data.MoleculeDatapoint.from_smi(smiles, np.random.randn(1)) for smiles in molecules]
    passing, head = {
        "bond MPNN, MSE": (chemprop.nn.BondMessagePassing, chemprop.nn.RegressionFFN),
        "atom MPNN, evidential": (chemprop.nn.AtomMessagePassing, chemprop.nn.EvidentialFFN),
    }[name]
    model = chemprop.models.MPNN(
        passing(d_h=16, dropout=0.1), chemprop.nn.MeanAggregation(), head(input_dim=16, hidden_dim=16), batch_norm=True
    )
    return fit(model, data.build_dataloader(data.MoleculeDataset(points), batch_size=5, seed=0), callbacks)


def train_pytorch_forecasting(name: str, callbacks: list[Any]) -> tuple[nn.Module, list[Any]]:
    import pytorch_forecasting as forecasting

    dataset = forecasting.TimeSeriesDataSet(
        waves(),
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=8,
        max_prediction_length=4,
        static_categoricals=["unique_id"],
        time_varying_unknown_reals=["y"],
        add_relative_time_idx=True,
    )
    model = getattr(forecasting, name).from_dataset(dataset, hidden_size=8, dropout=0.1)
    return fit(model, dataset.to_dataloader(batch_size=8), callbacks)


def train_neuralforecast(name: str, callbacks: list[Any]) -> tuple[nn.Module, list[Any]]:
    from neuralforecast import NeuralForecast, models
    from neuralforecast.losses.pytorch import DistributionLoss

    options = {
        "NHITS": {"mlp_units": [[16, 16]] * 3, "scaler_type": "robust"},
        "PatchTST": {"hidden_size": 8, "linear_hidden_size": 16, "n_heads": 2, "encoder_layers": 1, "patch_len": 4},
        "LSTM": {"encoder_hidden_size": 8, "decoder_hidden_size": 8, "loss": DistributionLoss("StudentT")},
    }[name]
    model = getattr(models, name)(
        h=4, input_size=16, max_steps=STEPS, windows_batch_size=8, callbacks=callbacks, **options, **QUIET
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(waves())
    trained = forecaster.models[0]  # a deep copy, with copies of the callbacks
    return trained, trained.trainer_kwargs["callbacks"]


class LanguageModel(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()  # from_pretrained turns dropout off

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def train_peft(name: str, callbacks: list[Any]) -> tuple[nn.Module, list[Any]]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "The ferry leaves at seven, and the bakery opens an hour later. Nobody on the island has ever complained."
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), lora)
    return fit(LanguageModel(model), torch.utils.data.DataLoader(tokens[0].unfold(0, 6, 2), batch_size=2), callbacks)


for library, train, names in [
    ("chemprop", train_chemprop, ["bond MPNN, MSE", "atom MPNN, evidential"]),
    ("pytorch-forecasting", train_pytorch_forecasting, ["TemporalFusionTransformer", "DeepAR"]),
    ("neuralforecast", train_neuralforecast, ["NHITS", "PatchTST", "LSTM"]),
    ("peft", train_peft, ["distilgpt2, LoRA"]),
]:
    SETUPS.extend(Setup(library, name, partial(train, name)) for name in names)
