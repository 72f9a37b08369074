package engine

// PlanesOf returns one copy of a *quant.Tensor, and whether it holds that copy.
// It is how this module's hot paths avoid the allocations of Tensor.Parts
// without a second exported way to do the same. Package quant sets it, once.
var PlanesOf func(tensor any, columnwise bool) (planes Planes, held bool)
