package table_test

import (
	"fmt"

	"stepcheck/model/human"
	"stepcheck/report/table"
)

func Example() {
	t := table.Table{Header: []string{"phase", "steps", "bound"}, Left: []int{2}}
	t.Add("decode", "7,012", "memory")
	t.Add("mixed", "816", "compute")
	fmt.Print(t)
	// Output:
	// phase   steps  bound
	// decode  7,012  memory
	// mixed     816  compute
}

func ExampleCSVText() {
	fmt.Println(human.CSVText("request-7"))
	fmt.Println(human.CSVText("=1+1"))
	// Output:
	// request-7
	// '=1+1
}
