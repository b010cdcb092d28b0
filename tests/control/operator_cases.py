"""Operators as users call them. A case's last statement is its result, with the rows first."""

from tests.control.kernels import cases

# `a` and `b` are all pairs of a dtype's edges, `d` is `b` without zeros, and `m` is a mask.
# These give torch's very bits, signed zeros included.
EXACT = cases("""
a + b ;; a - b ;; a * b ;; a / b ;; -a ;; a.abs() ;; a.sign() ;; a.sgn() ;; a.square() ;; 3 - a
a // d ;; a % d ;; a.fmod(d) ;; a.div(d, rounding_mode="trunc") ;; a // -3 ;; a % -3 ;; 7 % d
a.floor() ;; a.ceil() ;; a.trunc() ;; a.round() ;; a.reciprocal() ;; a.copysign(b) ;; a.signbit()
a < b ;; a <= b ;; a > b ;; a >= b ;; a == b ;; a != b ;; a < 0.5 ;; a == -1 ;; a > 300 ;; a == True
a.isnan() ;; a.isinf() ;; a.isfinite() ;; a.isposinf() ;; a.isneginf() ;; a.nan_to_num()
a.nan_to_num(1, 2, 3) ;; a.nan_to_num(0, 0, 0) ;; a.where(m, b) ;; torch.where(m, a, 2.5)
torch.where(m, 1, 0) ;; a.masked_fill(m, 1) ;; a.masked_fill(m, torch.tensor(1)) ;; a & b ;; a | b
a ^ b ;; ~a ;; a << b ;; a >> b ;; a << 3 ;; a >> 1 ;; a & 6 ;; a & True ;; a.logical_and(b)
a.logical_or(b) ;; a.logical_xor(b) ;; a.logical_not() ;; a.bool() ;; a.float() ;; a.double()
a.nan_to_num().clamp(-100, 100).long() ;; a.type_as(m) ;; a + 1 ;; a + 200 ;; a * 0.1 ;; a + True
a * m ;; a / 3 ;; 2 / a ;; a + 2**40 ;; a.multiply(3) ;; a * torch.tensor(0.1, dtype=torch.float64)
a + torch.tensor(300) ;; a + b.double() ;; a < torch.tensor(0.1, dtype=torch.float64)
a + m.to(torch.int8) ;; a.true_divide(4) ;; a ** 2 ;; a ** 3 ;; a ** 0 ;; a ** 1
torch.full_like(a, 3) ;; torch.ones_like(a) ;; a.new_zeros(a.shape) ;; c = a.clone(); c += b; c
c = a.clone(); c *= 3; c ;; c = a.clone(); c //= d; c ;; a.clone().lt_(b)
c = a.clone(); c |= b; c ;; c = a.clone(); c <<= 2; c ;; a.clone().mul_(b.double())
a.clone().zero_() ;; a.clone().copy_(m) ;; a.clone().fill_(1) ;; a.clone().logical_not_()
a.clone().masked_fill_(m, 0) ;; torch.add(a, b, out=torch.empty_like(a, dtype=torch.float64))
torch.div(a, b, out=a.new_empty(0).float()) ;; torch.where(m, a, b, out=torch.empty_like(a))
torch.lt(a, b, out=torch.empty_like(a)) ;; c = a.clone(); c[m] = 1; c
""")
NARROWED = cases("a.int() ;; a.to(torch.int16) ;; a.to(torch.int8) ;; a.byte() ;; a.long()")
REAL_DIVISIONS = cases('a // b ;; a % b ;; a.fmod(b) ;; a.div(b, rounding_mode="trunc")')

# These agree to some units in the last place. Which zero is the lesser is left open by torch.
CLOSE = cases("""
a.minimum(b) ;; a.maximum(b) ;; a.fmin(b) ;; a.fmax(b) ;; torch.max(a, b) ;; a.relu()
a.clamp(-1, 2) ;; a.clamp(min=b) ;; a.clamp(b, d) ;; a.clamp(max=0.5) ;; a.clip(2, 1)
a.clamp_min(1) ;; a.clamp_max(b) ;; a.sin() ;; a.cos() ;; a.tan() ;; a.asin() ;; a.acos()
a.atan() ;; a.sinh() ;; a.cosh() ;; a.tanh() ;; a.asinh() ;; a.acosh() ;; a.atanh() ;; a.exp()
a.exp2() ;; a.expm1() ;; a.log() ;; a.log2() ;; a.log10() ;; a.log1p() ;; a.erf() ;; a.erfc()
a.lgamma() ;; a.sqrt() ;; a.rsqrt() ;; a.sigmoid() ;; a.atan2(b) ;; a.hypot(b) ;; a ** 0.5
a ** -0.5 ;; a ** -1 ;; a ** -2 ;; a ** 1.5 ;; a ** 7 ;; a ** 11 ;; a ** b.clamp(max=63)
2 ** a.clamp(max=63) ;; 0.5 ** a ;; a.frac() ;; a.deg2rad() ;; a.heaviside(b) ;; a.isclose(b)
a.xlogy(b) ;; a.logaddexp(b) ;; a.logit() ;; a.clone().sigmoid_() ;; a.clone().clamp_(0, 1)
""")

# From here on, `x` and `y` are [rows, n] with ties, `z` also has NaNs and infinities, and `u` is
# [rows, 3, n]. `i` is [rows] and `j` is [rows, 4], within [0, n) and with duplicates.
ORDER = cases("""
z.sum(1) ;; z.amax(1) ;; z.amin(-1, True) ;; z.argmax(1) ;; z.argmin(1, True) ;; z.max(1)
z.min(1, True) ;; x.prod(1) ;; x.sum(1, dtype=x.dtype) ;; x.any(1) ;; x.all(1) ;; u.any((1, 2))
u.all(()) ;; x.count_nonzero(1) ;; u.sum((1, 2)) ;; u.sum(1) ;; u.amax((-1, 1), True) ;; u.argmax(1)
z.aminmax(dim=1) ;; x[:, :0].sum(1) ;; z.nansum(1) ;; z.sort(1).values ;; z.argsort(stable=True)
z.sort(dim=1, descending=True, stable=True) ;; z.topk(2).values ;; x.cumsum(1) ;; u.cumprod(1)
z[:, :4].cummax(1) ;; z[:, :4].cummin(1) ;; z.median(1).values ;; x.kthvalue(2).values ;; x.diff()
torch.max(x, 1, out=(x.new_empty(0), i.new_empty(0))) ;; torch.bucketize(z, table.sort().values)
torch.searchsorted(x.sort().values, z[:, :2].contiguous(), right=True)
""")
MOVES = cases("""
x.flip(1) ;; x.roll(2, 1) ;; u.roll((1, -1), (1, 2)) ;; torch.cat([x, i[:, None], y[:, ::2]], 1)
torch.stack([x, y], 2) ;; u.mT.flatten(1) ;; x.repeat(1, 2) ;; x.repeat_interleave(2, 1) ;; u.tril()
u.triu(1) ;; x[:, :3].diag_embed() ;; u.diagonal(0, 1, 2) ;; x.unfold(1, 2, 2) ;; x.split(2, 1)[1]
u[:, :, :3].rot90(1, (1, 2)) ;; F.pad(x, (1, 2)) ;; F.pad(x, (-1, 1), value=1)
F.pad(x, (2, 1), "reflect") ;; F.pad(x, (1, 2), "replicate") ;; F.pad(u, (1, 2), "circular")
F.pad(u, (1, 0, 0, 1), "reflect") ;; F.pad(u, (1, 0, 0, 1), "replicate")
c = x.clone(); c[:, 1:3] = y[:, :2]; c ;; c = u.clone(); v = c[:, 1]; c.mT[:, 0].zero_(); v
c = x.clone(); c[:, :-1] = c[:, 1:]; c ;; c = u.clone(); c.diagonal(0, 1, 2).add_(x[:, :3]); c
c = x.clone(); v = c.view(-1); c[:, 0] = y[:, 1]; v.view_as(x) ;; c = x.clone(); c.data[:, 0] = 1; c
c = x.clone(); c.data = y.clone(); c ;; c = x.clone(); c.unsqueeze_(1); c ;; x.T.contiguous().T
c = x.clone(); torch.mul(y[:, 0], y[:, 1], out=c[:, 2]); c ;; x.select_scatter(y[:, 0], 1, 2)
c = x.clone(); v = c.contiguous(); w = c.to(c.dtype); c[:, 0] = 1; v * w ;; x[:, :0]
""")
INDICES = cases("""
table[i] ;; table[j - n] ;; table[i.int()] ;; grid[i, j[:, 0]] ;; grid.T[i, j[:, 0]] ;; grid[i]
grid[:, i].T ;; grid.flip(0)[j, 1] ;; grid[j[:, :2, None], j[:, None, 2:]] ;; table.take(j)
grid.index_select(0, i) ;; x[rows(x), i - n] ;; u[rows(x), :, i] ;; x.gather(1, j)
u.gather(2, j[:, None, :2]) ;; x.roll(1, 1).take_along_dim(j, 1) ;; x[:, [2, 0, -1]]
x[:, table != 0] ;; x.scatter(1, j, y) ;; x.scatter(1, j, 1) ;; x.scatter_add(1, j, y)
x.clone().scatter_(1, i[:, None], 0) ;; x.scatter_reduce(1, j[:, :2], y, "amax")
x.scatter_reduce(1, j[:, :2], y, "mean", include_self=False)
c = x.clone(); c[rows(x), i - n] = y[:, 0]; c ;; F.one_hot(i, n)
c = u.clone(); c[rows(x), i % 3, j[:, 0]] += y[:, 0]; c
x.index_put((rows(x)[:, None], j), y[:, :4], accumulate=True)
c = x.clone(); c[x > 0] *= y[x > 0] + 1; c
c = u.clone(); c[i > 1, 0] = (x[i > 1] * table).abs(); c
c = u.clone(); c[x[:, :3] > 0, 1:] ^= True; c ;; c = x.clone(); c[i < 0] += table; c
c = x.clone(); c[:, [0, 2]] = y[:, :2]; c ;; c = x.clone(); c[i > 1] = table; c
c = u.clone(); c[i > 1, 0] = 1; c ;; x.index_add(1, i.new_tensor([1, 1, 0]), y[:, :3])
x.index_fill(1, i.new_tensor([-1]), 1) ;; x.index_copy(1, i.new_tensor([2, 0]), y[:, :2])
x @ grid ;; (u @ x[..., None]) ;; x @ table ;; torch.addmm(y, x, grid, beta=2.5, alpha=1.5)
""")

# `x`, `y` and `u` are now normal draws. `s` is [rows, 3, 3], `p` is positive definite, and `v` is
# [rows, 3].
REAL = cases("""
x.mean(1) ;; u.mean((1, 2), True) ;; x.var(1) ;; x.std(1, False) ;; torch.var_mean(u, (1, 2))
torch.std_mean(x, 1) ;; x.norm(dim=1) ;; x.norm(1, 1) ;; L.norm(x, inf, 1) ;; L.vector_norm(x, 3, 1)
L.vector_norm(x, 0, 1) ;; L.matrix_norm(u) ;; F.normalize(x) ;; x.logsumexp(1)
x[:, :3].logcumsumexp(1) ;; x.softmax(1) ;; u.log_softmax(1) ;; F.cosine_similarity(x, y)
x.lerp(y, 0.3) ;; x.lerp(y, x) ;; x.addcmul(x, y, value=2) ;; x.addcdiv(x, y) ;; x.add(y, alpha=2)
x.sub(y, alpha=3) ;; x.round(decimals=1) ;; torch.cdist(u, u[:, :2]) ;; F.pairwise_distance(x, y)
x.sinc() ;; x.nanmean(1) ;; x.ldexp(i[:, None] % 3) ;; F.mse_loss(x, y, reduction="none")
F.smooth_l1_loss(x, y, reduction="none") ;; F.cross_entropy(x, i, reduction="none")
torch.einsum("bi,bji->bj", x, u) ;; torch.einsum("bi,ij,bj->b", x, grid, y)
F.linear(u, grid, table) ;; u @ u.mT ;; (grid @ x.T).T ;; torch.addmm(y, x, grid, beta=2, alpha=3)
torch.zeros_like(x) @ grid[:, :2] ;; L.vecdot(x, y) ;; torch.vmap(torch.dot)(x, y)
torch.vmap(lambda w, k: w.roll(1)[k[None]].sin())(x, i) ;; torch.trapezoid(x)
""")
MATRICES = cases("""
v.cross(s[:, 0], dim=1) ;; L.cross(s, v[:, None]) ;; torch.einsum("bii->b", s)
v[:, :, None] * v[:, None] ;; s.matrix_power(3) ;; L.solve(p, v) ;; L.solve(p.flip(1), s)
L.solve(p, s, left=False) ;; p.inverse() ;; s.det() ;; L.slogdet(p.flip(1)) ;; p.logdet()
L.solve_ex(p, v) ;; L.cholesky(p) ;; L.cholesky_ex(p, upper=True) ;; s.cholesky_solve(L.cholesky(p))
L.solve_triangular(p, s, upper=True)
L.solve_triangular(p, s, upper=False, left=False, unitriangular=True)
L.solve(torch.eye(3).to(v) + 0.5, v.T).T ;; torch.vmap(torch.outer)(v, v)
torch.vmap(torch.trace)(s)
""")
ACTIVATIONS = cases("""
F.gelu(x) ;; F.gelu(x, approximate="tanh") ;; F.elu(x) ;; F.selu(x) ;; F.celu(x, 2)
F.softplus(30 * x) ;; F.silu(x) ;; F.leaky_relu(x, 0.1) ;; F.hardtanh(x) ;; F.relu6(4 * x)
F.mish(x) ;; F.hardswish(x) ;; F.hardsigmoid(x) ;; F.softsign(x) ;; F.logsigmoid(x)
F.tanhshrink(x) ;; F.softshrink(x) ;; F.hardshrink(x) ;; F.threshold(x, 0.1, 2) ;; F.glu(x[:, :4])
F.prelu(x, table) ;; F.softmin(x, 1) ;; F.relu(x.clone(), True) ;; F.elu(x.clone(), inplace=True)
F.leaky_relu_(x.clone()) ;; F.dropout(x, 0.5, False) ;; F.dropout(x.clone(), 0.5, False, True)
""")
DISTRIBUTIONS = cases("""
d = D.Normal(x, y.exp()); d.sample(), d.rsample(), d.log_prob(y), d.entropy(), d.cdf(y)
d = D.Categorical(logits=x); d.sample(), d.log_prob(i), d.entropy()
D.Categorical(u.softmax(2)).sample()
d = D.Bernoulli(logits=x); d.sample(), d.log_prob((y > 0).to(x))
D.Bernoulli(x.sigmoid()).sample() ;; d = D.Uniform(x, x + 1); d.sample(), d.log_prob(x + 0.5)
d = D.Poisson(v.exp()); d.log_prob(d.sample())
d = D.MultivariateNormal(v, p); d.sample(), d.log_prob(s[:, 0]), d.entropy()
d = D.MultivariateNormal(v, torch.eye(3).to(v) + 1); d.sample(), d.log_prob(s[:, 0])
D.MultivariateNormal(v, scale_tril=v.exp().diag_embed()).rsample()
D.OneHotCategorical(logits=v).sample() ;; D.Exponential(v.exp()).sample()
D.Laplace(v, 1).sample() ;; D.Independent(D.Normal(v, 1), 1).log_prob(s[:, 0])
D.TransformedDistribution(D.Normal(v, 1), D.TanhTransform()).sample()
F.gumbel_softmax(v, hard=True)
""")

# Between them, these have each kind of node in each of the kernel's four types.
PRIMITIVES = cases("""
z.amax(1) ;; (x.double() * y).sum(1) ;; (x.long() * 3).flip(1)[:, 1:] // 2 ;; (x > y).roll(1, 1)
(x > 1).any(1) ;; x.gather(1, j[:, :1]) ;; x.long().gather(1, j[:, :1])
(x > 0).gather(1, j[:, :1]) ;; grid[i, j[:, 0]] ;; x.scatter(1, j[:, :1], y)
(x @ grid).tanh() @ grid[:, :5] ;; x.double()[:, ::2] @ grid.double()[::2] ;; u[:, :, 2].exp()
torch.cat([y[:, :3], x[:, 1::2], table.expand_as(x)], 1) + 1 ;; torch.rand_like(x)
""")

LAYERS = {
    "Linear(8, 20)": "f(u)",
    "LayerNorm(8)": "f(u)",
    "LayerNorm((3, 8), bias=False)": "f(u)",
    "RMSNorm(8)": "f(x)",
    "GroupNorm(2, 8)": "f(x)",
    "BatchNorm1d(8)": "f(x)",
    "InstanceNorm1d(3, affine=True)": "f(u)",
    "Dropout()": "f(x)",
    "PReLU(8)": "f(x)",
    "nn.utils.parametrizations.weight_norm(Linear(8, 8))": "f(x)",
    "Embedding(8, 3)": "f(j)",
    "Bilinear(3, 2, 2)": "f(v, x[:, :2])",
    "RNNCell(8, 8)": "f(x, y)",
    "GRUCell(8, 8)": "f(x, y)",
    "LSTMCell(8, 8, bias=False)": "f(x, (y, u[:, 0]))",
    "RNN(8, 8, nonlinearity='relu')": "f(x[None], y[None])[0][0]",
    "GRU(8, 8, 2, batch_first=True)": "a, b = f(u[:, :2]); a, b.transpose(0, 1)",
    "LSTM(8, 8, bidirectional=True)": "a, (b, c) = f(u.transpose(0, 1)[:2]); a[1], b[1], c[0]",
    "LSTM(8, 8, 2, False, proj_size=3)": "a, (b, c) = f(x[None]); a[0], b[0], c[1]",
    "MultiheadAttention(4, 2, batch_first=True)": "f(*[u[:, :2, :4]] * 3, None, False)[0]",
}

# Values of `i` on which torch raises an error.
CHECKS = {
    "table[i]": (19, -20, 2**62, -(2**63)),
    "x[:, :4].gather(1, i[:, None] // 5)": (20, -1),
    "x.scatter(1, i[:, None], 1)": (19, -1),
    "F.embedding(i, grid)": (2**40, -1),
    "F.one_hot(i, n)": (19, -1),
    "7 // (i + 1)": (-1,),
    "L.inv(torch.eye(2) * (i + 1)[:, None, None])": (-1,),
    "D.Normal(x[:, 0], i + 1.0, True).log_prob(y[:, 0])": (-1,),
}
