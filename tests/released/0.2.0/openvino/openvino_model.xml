<?xml version="1.0"?>
<net name="onnx_Frontend_IR" version="11">
	<layers>
		<layer id="0" name="input" type="Parameter" version="opset1">
			<data shape="?,16" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="input">
					<dim>-1</dim>
					<dim>16</dim>
				</port>
			</output>
		</layer>
		<layer id="1" name="model.0.weight" type="Const" version="opset1">
			<data element_type="f32" shape="49, 16" offset="0" size="3136" />
			<output>
				<port id="0" precision="FP32" names="model.0.weight">
					<dim>49</dim>
					<dim>16</dim>
				</port>
			</output>
		</layer>
		<layer id="2" name="node_linear/WithoutBiases" type="MatMul" version="opset1">
			<data transpose_a="false" transpose_b="true" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>16</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>49</dim>
					<dim>16</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="3" name="Constant_91252" type="Const" version="opset1">
			<data element_type="f32" shape="" offset="3136" size="4" />
			<output>
				<port id="0" precision="FP32" />
			</output>
		</layer>
		<layer id="4" name="Multiply_91255" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
				<port id="1" precision="FP32" />
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="5" name="Constant_91253" type="Const" version="opset1">
			<data element_type="f32" shape="" offset="3136" size="4" />
			<output>
				<port id="0" precision="FP32" />
			</output>
		</layer>
		<layer id="6" name="model.0.bias" type="Const" version="opset1">
			<data element_type="f32" shape="49" offset="3140" size="196" />
			<output>
				<port id="0" precision="FP32" names="model.0.bias">
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="7" name="Multiply_91256" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32" />
				<port id="1" precision="FP32">
					<dim>49</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="8" name="node_linear" type="Add" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>49</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32" names="linear">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="9" name="node_relu" type="ReLU" version="opset1">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="FP32" names="relu">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="10" name="model.2.weight" type="Const" version="opset1">
			<data element_type="f32" shape="35, 49" offset="3336" size="6860" />
			<output>
				<port id="0" precision="FP32" names="model.2.weight">
					<dim>35</dim>
					<dim>49</dim>
				</port>
			</output>
		</layer>
		<layer id="11" name="node_linear_1/WithoutBiases" type="MatMul" version="opset1">
			<data transpose_a="false" transpose_b="true" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>49</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>35</dim>
					<dim>49</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="12" name="Constant_91261" type="Const" version="opset1">
			<data element_type="f32" shape="" offset="3136" size="4" />
			<output>
				<port id="0" precision="FP32" />
			</output>
		</layer>
		<layer id="13" name="Multiply_91264" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
				<port id="1" precision="FP32" />
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="14" name="Constant_91262" type="Const" version="opset1">
			<data element_type="f32" shape="" offset="3136" size="4" />
			<output>
				<port id="0" precision="FP32" />
			</output>
		</layer>
		<layer id="15" name="model.2.bias" type="Const" version="opset1">
			<data element_type="f32" shape="35" offset="10196" size="140" />
			<output>
				<port id="0" precision="FP32" names="model.2.bias">
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="16" name="Multiply_91265" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32" />
				<port id="1" precision="FP32">
					<dim>35</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="17" name="node_linear_1" type="Add" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>35</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32" names="linear_1">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="18" name="node_relu_1" type="ReLU" version="opset1">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="FP32" names="relu_1">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="19" name="model.4.weight" type="Const" version="opset1">
			<data element_type="f32" shape="4, 35" offset="10336" size="560" />
			<output>
				<port id="0" precision="FP32" names="model.4.weight">
					<dim>4</dim>
					<dim>35</dim>
				</port>
			</output>
		</layer>
		<layer id="20" name="node_linear_2/WithoutBiases" type="MatMul" version="opset1">
			<data transpose_a="false" transpose_b="true" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>35</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>4</dim>
					<dim>35</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="21" name="Constant_91270" type="Const" version="opset1">
			<data element_type="f32" shape="" offset="3136" size="4" />
			<output>
				<port id="0" precision="FP32" />
			</output>
		</layer>
		<layer id="22" name="Multiply_91273" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
				</port>
				<port id="1" precision="FP32" />
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="23" name="Constant_91271" type="Const" version="opset1">
			<data element_type="f32" shape="" offset="3136" size="4" />
			<output>
				<port id="0" precision="FP32" />
			</output>
		</layer>
		<layer id="24" name="model.4.bias" type="Const" version="opset1">
			<data element_type="f32" shape="4" offset="10896" size="16" />
			<output>
				<port id="0" precision="FP32" names="model.4.bias">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="25" name="Multiply_91274" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32" />
				<port id="1" precision="FP32">
					<dim>4</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="26" name="output" type="Add" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>4</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32" names="output">
					<dim>-1</dim>
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="27" name="output/sink_port_0" type="Result" version="opset1" output_names="output">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
				</port>
			</input>
		</layer>
	</layers>
	<edges>
		<edge from-layer="0" from-port="0" to-layer="2" to-port="0" />
		<edge from-layer="1" from-port="0" to-layer="2" to-port="1" />
		<edge from-layer="2" from-port="2" to-layer="4" to-port="0" />
		<edge from-layer="3" from-port="0" to-layer="4" to-port="1" />
		<edge from-layer="4" from-port="2" to-layer="8" to-port="0" />
		<edge from-layer="5" from-port="0" to-layer="7" to-port="0" />
		<edge from-layer="6" from-port="0" to-layer="7" to-port="1" />
		<edge from-layer="7" from-port="2" to-layer="8" to-port="1" />
		<edge from-layer="8" from-port="2" to-layer="9" to-port="0" />
		<edge from-layer="9" from-port="1" to-layer="11" to-port="0" />
		<edge from-layer="10" from-port="0" to-layer="11" to-port="1" />
		<edge from-layer="11" from-port="2" to-layer="13" to-port="0" />
		<edge from-layer="12" from-port="0" to-layer="13" to-port="1" />
		<edge from-layer="13" from-port="2" to-layer="17" to-port="0" />
		<edge from-layer="14" from-port="0" to-layer="16" to-port="0" />
		<edge from-layer="15" from-port="0" to-layer="16" to-port="1" />
		<edge from-layer="16" from-port="2" to-layer="17" to-port="1" />
		<edge from-layer="17" from-port="2" to-layer="18" to-port="0" />
		<edge from-layer="18" from-port="1" to-layer="20" to-port="0" />
		<edge from-layer="19" from-port="0" to-layer="20" to-port="1" />
		<edge from-layer="20" from-port="2" to-layer="22" to-port="0" />
		<edge from-layer="21" from-port="0" to-layer="22" to-port="1" />
		<edge from-layer="22" from-port="2" to-layer="26" to-port="0" />
		<edge from-layer="23" from-port="0" to-layer="25" to-port="0" />
		<edge from-layer="24" from-port="0" to-layer="25" to-port="1" />
		<edge from-layer="25" from-port="2" to-layer="26" to-port="1" />
		<edge from-layer="26" from-port="2" to-layer="27" to-port="0" />
	</edges>
	<rt_info>
		<info name="OpenVINO Runtime" value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
	</rt_info>
</net>
