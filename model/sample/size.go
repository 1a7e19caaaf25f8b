package sample

import "math/bits"

// SizeClass bins a count of requests or tokens, which is not negative, so that steps of a similar
// size can be grouped. Each doubling is cut into 2^precision classes, which are numbered from 0:
//
//	precision 0:  0, 1, 2-3, 4-7, 8-15, ...
//	precision 1:  0, 1, 2, 3, 4-5, 6-7, 8-11, 12-15, ...
func SizeClass(n, precision int) int {
	shift := max(0, bits.Len(uint(n))-1-precision)
	return shift<<precision + n>>shift
}

// SizeBounds returns the least and the greatest count in a class.
func SizeBounds(class, precision int) (low, high int) {
	shift := max(0, class>>precision-1)
	low = (class - shift<<precision) << shift
	return low, low + 1<<shift - 1
}
