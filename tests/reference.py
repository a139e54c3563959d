"""The specification of `vit_classify`, read on its own: numpy, loops, float64."""

import math

import numpy as np


def norm(token):
    return (token - token.mean()) / math.sqrt(token.var() + 1e-5)


def gelu(z):
    return 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


def classify_one(image, w_proj, cls_token, pos_embed, blocks_weights, w_head, num_heads):
    channels, height, width = image.shape
    side = math.isqrt(len(w_proj) // channels)
    seq = [cls_token]
    for top in range(0, height, side):
        for left in range(0, width, side):
            seq.append(image[:, top : top + side, left : left + side].ravel() @ w_proj)
    seq = np.array(seq) + pos_embed
    head_width = len(cls_token) // num_heads
    for w_q, w_k, w_v, w_o, w_mlp1, w_mlp2 in blocks_weights:
        h = np.array([norm(token) for token in seq])
        q, k, v = h @ w_q, h @ w_k, h @ w_v
        attended = np.zeros_like(seq)
        for head in range(num_heads):
            part = slice(head * head_width, (head + 1) * head_width)
            for index in range(len(seq)):
                scores = k[:, part] @ q[index, part] / math.sqrt(head_width)
                shares = np.exp(scores - scores.max())
                attended[index, part] = shares / shares.sum() @ v[:, part]
        y = seq + attended @ w_o
        seq = y + gelu(np.array([norm(token) for token in y]) @ w_mlp1) @ w_mlp2
    return seq[0] @ w_head


def reference_logits(x, tensors, num_heads):
    weights = {name: tensor.detach().double().numpy() for name, tensor in tensors.items()}
    images = np.asarray(x, np.float64)
    return np.array([classify_one(image, **weights, num_heads=num_heads) for image in images])
