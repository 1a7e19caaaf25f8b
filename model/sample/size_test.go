package sample_test

import (
	"fmt"
	"testing"

	"stepcheck/model/sample"
)

func Example() {
	fmt.Println(sample.SizeBounds(sample.SizeClass(100, 0), 0))
	fmt.Println(sample.SizeBounds(sample.SizeClass(100, 1), 1))
	fmt.Println(sample.SizeBounds(sample.SizeClass(100, 3), 3))
	// Output:
	// 64 127
	// 96 127
	// 96 103
}

func TestClassesCoverEveryCountOnce(t *testing.T) {
	for precision := range 4 {
		next := 0
		for class := range 24 << precision {
			low, high := sample.SizeBounds(class, precision)
			if low != next || sample.SizeClass(low, precision) != class || sample.SizeClass(high, precision) != class {
				t.Fatalf("precision %d: class %d is %d-%d, after a class that ended at %d", precision, class, low, high, next-1)
			}
			next = high + 1
		}
	}
}
