// Package quant quantizes dense tensors to FP8, FP6, FP4, INT8, INT4 and
// ternary, and back.
//
// # The model
//
// A tensor of any rank is treated as a matrix whose columns are its last
// dimension. A [Recipe] cuts that matrix into blocks, gives each block a scale,
// and stores each element as a short code; its value is the decoded code times
// the scale. Blocks at the edges are simply shorter.
//
// Start with a plain recipe such as [FP8], [FP8Block], [MXFP4] or [NVFP4].
// [Preset] returns the recipes that reproduce an upstream library bit for bit,
// and [NewRecipe] makes your own. The bits do not depend on the instruction set
// or the number of threads.
//
// # Allocation
//
// [Quantize] and [Tensor.Dequantize] allocate their results.
// [Quantizer.QuantizeInto] and [Tensor.DequantizeInto] reuse a destination and
// allocate nothing once it is large enough. The source and the destination must
// not share memory.
//
// # Sharing
//
// [Tensor.View], [Tensor.Slice] and [Tensor.SetData] share memory instead of
// copying it, and writing to one tensor shows in the others. A write never
// leaves one of them inconsistent: if it would change the layout, or a scale that
// elements outside the written tensor depend on, that tensor first moves to
// memory of its own. [FromParts] and [Tensor.Parts] share raw buffers, which are
// the caller's to keep consistent.
//
// Recipes and Quantizers are values, safe to use from any number of goroutines.
// So is a [Tensor] while nothing writes to it.
//
// # Gradients
//
// Go has no autograd. Clone, View, Reshape and Contiguous keep every value and
// its row-major position, so the gradient of their input is the dense gradient
// of their output, reshaped with [tensor.Dense.Reshape].
package quant
