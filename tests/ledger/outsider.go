// Checks receipts and consistency proofs with Go's own code. Prints "ok" or the reason for each line of JSON.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type claim struct {
	Key, Checkpoint string
	Proof           []tlog.Hash
	Index           int64  // with Leaf, a receipt
	Leaf            []byte
	Earlier         string // a checkpoint, for a consistency proof
}

func open(text, key string) (tlog.Tree, error) {
	verifier, err := note.NewVerifier(key)
	if err != nil {
		return tlog.Tree{}, err
	}
	opened, err := note.Open([]byte(text), note.VerifierList(verifier))
	if err != nil {
		return tlog.Tree{}, err
	}
	// tlog.ParseTree takes no origin but Go's.
	lines := strings.Split(opened.Text, "\n")
	size, err := strconv.ParseInt(lines[1], 10, 64)
	if err != nil {
		return tlog.Tree{}, err
	}
	root, err := tlog.ParseHash(lines[2])
	return tlog.Tree{N: size, Hash: root}, err
}

func (c claim) check() error {
	tree, err := open(c.Checkpoint, c.Key)
	if err != nil {
		return err
	}
	if c.Earlier == "" {
		return tlog.CheckRecord(c.Proof, tree.N, tree.Hash, c.Index, tlog.RecordHash(c.Leaf))
	}
	earlier, err := open(c.Earlier, c.Key)
	if err != nil {
		return err
	}
	return tlog.CheckTree(c.Proof, tree.N, tree.Hash, earlier.N, earlier.Hash)
}

func main() {
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var c claim
		if err := input.Decode(&c); err != nil {
			panic(err)
		}
		if err := c.check(); err != nil {
			fmt.Println(strconv.Quote(err.Error()))
		} else {
			fmt.Println("ok")
		}
	}
}
