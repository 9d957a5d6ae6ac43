"""Layers for sequences, images, graphs and tables."""

import torch
from torch import nn

from benchmarks.libraries.setups import IMAGES, ROWS, TOKENS, WIDTH, Using, layer


@layer("x-transformers")
def rotary_decoder() -> nn.Module:
    from x_transformers import Decoder

    return Using(
        TOKENS,
        lambda x, net: net(x),
        Decoder(dim=32, depth=2, heads=2, rotary_pos_emb=True, attn_dim_head=64, ff_glu=True),
    )


@layer("diffusers")
def denoising_unet() -> nn.Module:
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    net = UNet2DModel(16, 4, 4, block_out_channels=[16, 16], layers_per_block=1, norm_num_groups=4, **blocks)
    return Using(IMAGES, lambda x, net: net(x + torch.randn_like(x), torch.randint(1000, (8,))).sample, net)


@layer("diffusers")
def vector_quantised_autoencoder() -> nn.Module:
    from diffusers import VQModel

    net = VQModel(4, 4, block_out_channels=[16], num_vq_embeddings=16, norm_num_groups=4)
    return Using(IMAGES, lambda x, net: (out := net(x)).sample + out.commit_loss, net)


@layer("monai")
def unet_with_a_dice_loss() -> nn.Module:
    from monai.losses import DiceFocalLoss
    from monai.networks.nets import UNet

    net, loss = UNet(2, 4, 3, (8, 16, 32), (2, 2), num_res_units=1), DiceFocalLoss(softmax=True, to_onehot_y=True)
    return Using(IMAGES, lambda x, net: loss(net(x), torch.randint(3, (8, 1, 16, 16))), net)


@layer("kornia")
def warp_and_edges() -> nn.Module:
    import kornia

    def use(x: torch.Tensor) -> torch.Tensor:
        return kornia.filters.sobel(kornia.geometry.rotate(x, 20 * x[:, 0, 0, 0]))

    return Using(IMAGES, use)


@layer("torch_geometric")
def graph_attention() -> nn.Module:
    from torch_geometric.nn import GATv2Conv, SAGEConv

    edges = torch.randint(256, (2, 2048))
    return Using(
        (256, 32),
        lambda x, first, second: second(first(x, edges).relu(), edges),
        GATv2Conv(32, 8, heads=4, dropout=0.1),
        SAGEConv(32, 32, aggr="max"),
    )


@layer("mambapy")
def parallel_scan() -> nn.Module:
    from mambapy.mamba import Mamba, MambaConfig

    return Using(TOKENS, lambda x, net: net(x), Mamba(MambaConfig(d_model=32, n_layers=2)))


@layer("ncps")
def liquid_network() -> nn.Module:
    from ncps.torch import CfC

    return Using(TOKENS, lambda x, net: net(x)[0], CfC(32, 32))


@layer("revlib")
def reversible_blocks() -> nn.Module:
    import revlib

    blocks = [nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Dropout(0.1)) for _ in range(4)]
    return revlib.ReversibleSequential(*blocks, split_dim=1)


@layer("reformer-pytorch")
def hashed_attention() -> nn.Module:
    from reformer_pytorch import Reformer

    return Using((8, 32, 32), lambda x, net: net(x), Reformer(32, 2, heads=2, bucket_size=8, n_hashes=2))


@layer("st-moe-pytorch")
def routed_experts() -> nn.Module:
    from st_moe_pytorch import MoE

    return Using(TOKENS, lambda x, net: (out := net(x))[0] + out[1], MoE(32, num_experts=4))


@layer("pytorch-tabnet")
def sparse_feature_masks() -> nn.Module:
    from pytorch_tabnet.tab_network import TabNet

    return Using(
        (ROWS, WIDTH),
        lambda x, net: (out := net(x))[0] - 1e-3 * out[1],
        TabNet(WIDTH, 16, group_attention_matrix=torch.eye(WIDTH)),
    )


@layer("tensorly-torch")
def factorised_layer() -> nn.Module:
    import tltorch

    return tltorch.FactorizedLinear((16, 16), (16, 16), factorization="cp", rank=16)


@layer("e3nn")
def equivariant_product() -> nn.Module:
    from e3nn import o3

    product = o3.FullyConnectedTensorProduct("8x0e + 8x1o", "0e + 1o + 2e", "8x0e + 8x1o")
    return Using((256, 32), lambda x, net: net(x, o3.spherical_harmonics([0, 1, 2], x[:, :3], True)), product)


@layer("brevitas")
def four_bit_convolutions() -> nn.Module:
    import brevitas.nn as qnn

    net = nn.Sequential(
        qnn.QuantConv2d(4, 8, 3, weight_bit_width=4), qnn.QuantReLU(bit_width=4), qnn.QuantConv2d(8, 8, 3)
    )
    return Using(IMAGES, lambda x, net: net(x), net)


@layer("sinabs")
def leaky_spiking_neurons() -> nn.Module:
    from sinabs.layers import LIF

    def use(x: torch.Tensor, neurons: nn.Module) -> torch.Tensor:
        neurons.reset_states()
        return neurons(3 * x)

    return Using(TOKENS, use, LIF(tau_mem=2.0, norm_input=False, shape=(ROWS, 32)))


@layer("vector-quantize-pytorch")
def residual_quantiser() -> nn.Module:
    from vector_quantize_pytorch import ResidualVQ

    return Using(
        TOKENS, lambda x, net: (out := net(x))[0] + out[2].sum(), ResidualVQ(dim=32, num_quantizers=2, codebook_size=16)
    )


@layer("vector-quantize-pytorch")
def finite_scalar_quantiser() -> nn.Module:
    from vector_quantize_pytorch import FSQ

    return Using(TOKENS, lambda x, net: net(x)[0], FSQ([8, 5, 5], dim=32))
